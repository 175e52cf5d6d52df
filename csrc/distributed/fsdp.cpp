#include "distributed/fsdp.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "base/process.h"
#include "dispatch/lowered_op.h"
#include "hlo/arrays.h"
#include "interpret/tensors.h"
#include "ir/storage_primitives.h"
#include "pjrt/ffi.h"
#include "runtime/runtime.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"

namespace torch_pjrt::distributed {
namespace {

using hlo::Op;
using hlo::Ops;
using ir::LoweringContext;

constexpr const char* kPack = "torch_pjrt.pack";
constexpr const char* kUnpack = "torch_pjrt.unpack";

// A packed array has a row for each rank, in which each part has some columns. A part fills its
// columns row by row, and zeros fill what it leaves. The configuration of both kernels is the
// bytes of an element, then each part's width.
template <typename Copy>
void for_each_run(const pjrt::FfiCall& call, const pjrt::FfiArray& packed, Copy copy) {
  const int64_t size = call.config()[0];
  const auto widths = call.config().subspan(1);
  call.in_parallel(packed.dims[0], [&](int64_t row) {
    std::byte* run = static_cast<std::byte*>(packed.data) + row * packed.dims[1] * size;
    for (size_t part = 0; part < widths.size(); ++part) {
      copy(run, part, row * widths[part] * size, widths[part] * size);
      run += widths[part] * size;
    }
  });
}

// (flat parts..., optionally the order) -> packed
void pack(const pjrt::FfiCall& call) {
  for_each_run(call, call.result(0), [&](std::byte* run, size_t part, int64_t at, int64_t bytes) {
    const pjrt::FfiArray from = call.operand(part);
    const int64_t present = std::clamp<int64_t>(from.dims[0] * call.config()[0] - at, 0, bytes);
    if (present > 0) std::memcpy(run, static_cast<const std::byte*>(from.data) + at, present);
    std::memset(run + present, 0, bytes - present);
  });
}

// packed -> parts...
void unpack(const pjrt::FfiCall& call) {
  for_each_run(call, call.operand(0), [&](std::byte* run, size_t part, int64_t at, int64_t bytes) {
    std::memcpy(static_cast<std::byte*>(call.result(part).data) + at, run, bytes);
  });
}

Dims config_of(DType dtype, Dims widths) {
  static std::once_flag registered;
  std::call_once(registered, [] {
    pjrt::register_ffi_function<pack>(runtime::Runtime::get().client(), kPack);
    pjrt::register_ffi_function<unpack>(runtime::Runtime::get().client(), kUnpack);
  });
  widths.insert(widths.begin(), size_of(dtype));
  return widths;
}

Op lower_pack(LoweringContext& context, Ops parts, const Dims& widths, const Type& packed) {
  for (Op& part : parts) part = flatten(part);
  if (context.builder.target.cpu_kernels) {
    if (context.order) parts.push_back(context.order);
    return custom_call(parts, {kPack, config_of(packed.dtype, widths), {packed}})[0];
  }
  const Op zero = hlo::full(context.builder, {packed.dtype, {}}, 0);
  for (size_t i = 0; i < parts.size(); ++i) {
    const int64_t missing = packed.dims[0] * widths[i] - parts[i].type().numel();
    parts[i] = reshape(pad(parts[i], zero, {0}, {missing}), {packed.dims[0], widths[i]});
  }
  return concatenate(parts, 1);
}

Ops lower_unpack(const LoweringContext& context, Op packed, const Dims& widths) {
  if (context.builder.target.cpu_kernels) {
    hlo::CustomCall call{kUnpack, config_of(packed.type().dtype, widths)};
    for (int64_t width : widths) {
      call.results.push_back({packed.type().dtype, {packed.type().dims[0], width}});
    }
    return custom_call({packed}, call);
  }
  Ops parts;
  int64_t start = 0;
  for (int64_t width : widths) {
    parts.push_back(slice_axis(packed, 1, start, width));
    start += width;
  }
  return parts;
}

// `pattern` lacks only its geometries, which with its name must determine all the rest.
void record(ir::Primitive primitive, at::TensorList inputs, at::TensorList outputs) {
  const DeviceScope scope = tensor::on_device_of(inputs[0]);
  CacheKey key = {std::ssize(inputs)};
  append_list(key, primitive.name);
  const auto places_of = [&](at::TensorList tensors, std::vector<ir::Geometry>& geometries) {
    std::vector<trace::Place> places;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.is_xla(), primitive.name, ": expected xla tensors, got one on ",
                  tensor.device());
      geometries.push_back(tensor::geometry_of(tensor));
      geometries.back().append_to(key);
      places.push_back(tensor::place_of(tensor, geometries.back()));
    }
    return places;
  };
  const std::vector<trace::Place> operands = places_of(inputs, primitive.operands);
  const std::vector<trace::Place> results = places_of(outputs, primitive.results);
  static const NoDestructor<Cache<ir::PrimitivePtr>> known;
  const ir::PrimitivePtr shared =
      known->find_or_make(key, [&] { return intern(std::move(primitive)); });
  dispatch::record_node(shared, operands, {}, results);
}

// Checks that `packed` is a matrix with exactly these columns.
void check_columns(const char* op, const at::Tensor& packed, const Dims& widths) {
  int64_t total = 0;
  for (int64_t width : widths) total += width;
  TORCH_CHECK(packed.dim() == 2 && packed.size(1) == total, op, ": expected a matrix of ", total,
              " columns, got sizes ", packed.sizes());
}

// Splits each tensor's first axis between the rows of `packed`.
void record_pack(const char* op, at::TensorList tensors, const at::Tensor& packed) {
  const int64_t rows = packed.size(0);
  std::vector<at::Tensor> parts;
  Dims widths;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    parts.push_back(tensor.resolve_conj().resolve_neg().to(packed.scalar_type()));
    widths.push_back((tensor.size(0) + rows - 1) / rows * (tensor.numel() / tensor.size(0)));
  }
  check_columns(op, packed, widths);
  if (parts.empty()) return;
  const Type type = tensor::geometry_of(packed).type();
  const auto lower = [=](LoweringContext& context, const Ops& operands, const Ops&) {
    return Ops{lower_pack(context, operands, widths, type)};
  };
  const auto evaluate = [=](ir::Evaluation& call) {
    const at::Tensor whole = interpret::result_tensor(call, 0);
    int64_t start = 0;
    for (size_t i = 0; i < widths.size(); start += widths[i++]) {
      const at::Tensor part = interpret::operand_tensor(call, i).flatten();
      const int64_t missing = rows * widths[i] - part.numel();
      whole.narrow(1, start, widths[i])
          .copy_((missing == 0 ? part : at::constant_pad_nd(part, {0, missing}))
                     .reshape({rows, widths[i]}));
    }
    return true;
  };
  record({.name = "pack", .lower = lower, .evaluate = evaluate, .is_exact = true}, parts, packed);
}

std::tuple<at::Tensor, at::Tensor> all_gather_copy_in(at::TensorList shards,
                                                      const at::Tensor& gathered,
                                                      at::IntArrayRef /*sizes*/, int64_t count,
                                                      int64_t rank) {
  const at::Tensor own = gathered.narrow(0, rank * count, count);
  record_pack("all_gather_copy_in", shards, own.unsqueeze(0));
  return {own, gathered};
}

void chunk_cat(at::TensorList gradients, int64_t dim, int64_t chunks, at::Tensor& out) {
  TORCH_CHECK(dim == 0 && chunks > 0 && out.size(0) == chunks,
              "chunk_cat: expected dim 0 and a row for each of ", chunks, " chunks, got dim ", dim,
              " and sizes ", out.sizes());
  record_pack("chunk_cat", gradients, out);
}

void split_with_sizes_copy(const at::Tensor& packed, at::IntArrayRef /*sizes*/, int64_t dim,
                           at::TensorList out) {
  std::vector<at::Tensor> parts;
  Dims widths;
  for (const at::Tensor& part : out) {
    TORCH_CHECK(dim == 1 && part.dim() == 2 && part.size(0) == packed.size(0) &&
                    part.dtype() == packed.dtype(),
                "split_with_sizes_copy: expected dim 1 and columns of ", packed.toString(),
                packed.sizes(), ", got dim ", dim, " and ", part.toString(), part.sizes());
    if (part.numel() == 0) continue;
    parts.push_back(part);
    widths.push_back(part.size(1));
  }
  if (parts.empty()) return;
  check_columns("split_with_sizes_copy", packed, widths);
  const auto lower = [=](LoweringContext& context, const Ops& operands, const Ops&) {
    return lower_unpack(context, operands[0], widths);
  };
  const auto evaluate = [=](ir::Evaluation& call) {
    const std::vector<at::Tensor> columns =
        interpret::operand_tensor(call, 0).split_with_sizes(widths, 1);
    for (size_t i = 0; i < columns.size(); ++i) interpret::result_tensor(call, i).copy_(columns[i]);
    return true;
  };
  record({.name = "unpack", .lower = lower, .evaluate = evaluate, .is_exact = true}, packed, parts);
}

Ops lower_hold(LoweringContext& context, Ops operands, const Ops& /*scalars*/) {
  if (context.order && context.builder.target.cpu_kernels) {
    operands.insert(operands.begin(), context.order);
    context.order =
        custom_call(operands, {ir::kFenceFunction, {}, {context.order.type()}, {{0, 0}}})[0];
  }
  return {};
}

}  // namespace

void hold_collectives_for(at::TensorList tensors) {
  const at::AutoDispatchBelowADInplaceOrView no_gradient;
  std::vector<at::Tensor> stored;  // As they lie in memory, so that reading them costs no copy.
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    stored.push_back(
        tensor.as_strided({tensor.is_non_overlapping_and_dense() ? tensor.numel() : 1}, {1}));
  }
  if (stored.empty()) return;
  record({.name = "hold_collectives",
          .lower = lower_hold,
          .effect = ir::Effect{[](const std::string&, std::span<const ir::Scalar>) {}},
          .evaluate = [](ir::Evaluation&) { return true; }},
         stored, {});
}

TORCH_LIBRARY_IMPL(fsdp, XLA, library) {
  library.impl("all_gather_copy_in", TORCH_FN(all_gather_copy_in));
  library.impl("chunk_cat", TORCH_FN(chunk_cat));
  library.impl("split_with_sizes_copy", TORCH_FN(split_with_sizes_copy));
}

}  // namespace torch_pjrt::distributed
