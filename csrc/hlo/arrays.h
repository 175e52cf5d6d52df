// Operations that rearrange, index, reduce and contract arrays, named as in the StableHLO
// specification. Those that would change nothing return their operand.
#pragma once

#include <functional>
#include <utility>

#include "hlo/broadcast.h"
#include "hlo/reshape.h"

namespace torch_pjrt::hlo {

Op iota(Builder& builder, const Type& type, int64_t axis);

Op reverse(Op x, const Dims& axes);
Op concatenate(const Ops& parts, int64_t axis);
Op slice(Op x, const Dims& starts, const Dims& limits, Dims strides = {});
Op slice_axis(Op x, int64_t axis, int64_t start, int64_t length);
Op pad(Op x, Op filler, const Dims& low, const Dims& high, Dims interior = {});
Op dynamic_slice(Op x, const Ops& starts, const Dims& sizes);
Op dynamic_update_slice(Op x, Op update, const Ops& starts);
// Between real types. A narrower one adds a last axis; a wider one consumes it.
Op bitcast(Op x, DType dtype);
// XLA's CPU backend slices, joins and updates bfloat16 as float32, which changes the bits of a NaN.
// To another view of the storage they may be part of an integer. So this gives integers in its
// place.
Op for_moving(Op x);

using Combine = std::function<Op(Op, Op)>;
// Gets an element of each array, then another element of each, and gives one for each.
using CombineMany = std::function<Ops(const Ops&)>;

// `indices` ends in an axis of coordinates along the leading axes of `x`, which must be in range.
// The result has the other axes of `indices`, then the other axes of `x`.
Op gather(Op x, Op indices);
// The reverse of gather: combines each of `updates` into the place its index names, if any.
Op scatter(Op x, Op indices, Op updates, const Combine& combine);

Ops reduce(const Ops& arrays, const Ops& identities, const Dims& axes, const CombineMany& combine);
Op reduce(Op x, Op identity, const Dims& axes, const Combine& combine);
Op reduce_sum(Op x, const Dims& axes);
Op reduce_max(Op x, const Dims& axes);
Op reduce_min(Op x, const Dims& axes);
// Gives `reduced` back the axes that were reduced, with size one.
Op keep_axes(Op reduced, const Dims& axes);

// Empty members mean no striding, padding or dilation.
struct Window {
  Dims strides;
  Dims low;
  Dims high;
  Dims input_dilation;
  Dims window_dilation;
};

Ops reduce_window(const Ops& arrays, const Ops& identities, const Dims& sizes, Window window,
                  const CombineMany& combine);
Op sum_window(Op x, const Dims& sizes, const Window& window);

// Half types accumulate into float32, and stay so unless it `rounds`. The result has the batch
// axes, then the free axes of `a`, then those of `b`.
Op dot_general(Op a, Op b, const Dims& a_contracted, const Dims& b_contracted,
               const Dims& batch = {}, bool rounds = false);

// Where an array keeps its two special axes; the rest are spatial, in order. For the kernel,
// `batch` is the output feature.
struct ConvolutionAxes {
  int64_t batch;
  int64_t feature;
};

struct Convolution {
  ConvolutionAxes input;
  ConvolutionAxes kernel;
  ConvolutionAxes output;
  Window window;
  int64_t feature_groups = 1;
  int64_t batch_groups = 1;
};

Op convolution(Op x, Op kernel, Convolution how);

struct CustomCall {
  std::string target;
  Dims config;
  std::vector<Type> results;
  std::vector<std::pair<int, int>> operand_to_result_aliases;
  bool has_side_effect = false;
  // What the target allocates for itself, at most, apart from a fixed amount for each thread.
  int64_t workspace_bytes = 0;
};

Ops custom_call(const Ops& operands, const CustomCall& call);
// Of XLA's older kind, whose configuration is text. Its arrays are row-major too.
Ops custom_call_with_text(std::string_view target, const Ops& operands,
                          const std::vector<Type>& results, std::string_view config);

}  // namespace torch_pjrt::hlo
