#include "hlo/arrays.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "base/text.h"
#include "hlo/elementwise.h"
#include "hlo/guards.h"
#include "hlo/loop_shape.h"
#include "hlo/partitioning.h"

namespace torch_pjrt::hlo {
namespace {

std::string precision_for(Op operand) {
  constexpr std::array kNames = {"DEFAULT", "HIGH", "HIGHEST"};
  const Builder& builder = operand.builder();
  Precision precision = builder.target.is_accelerator ? builder.precision : Precision::kHighest;
  // Nothing is lost, and XLA keeps a product of higher precision from some of its kernels.
  if (builder.target.is_accelerator && is_half(operand.dtype())) precision = Precision::kDefault;
  const std::string each =
      str_cat("#stablehlo<precision ", kNames.at(static_cast<size_t>(precision)), '>');
  return str_cat("precision_config = [", each, ", ", each, ']');
}

Ops emit_reduction(std::string_view name, const Ops& arrays, const Ops& identities,
                   const Dims& dims, const std::string& attributes, const CombineMany& combine) {
  Ops operands = arrays;
  operands.insert(operands.end(), identities.begin(), identities.end());
  std::vector<Type> types;
  for (Op x : arrays) types.push_back({x.dtype(), dims});
  std::vector<Type> parameters;
  for (Op operand : operands) parameters.push_back({operand.dtype(), {}});
  Builder& builder = arrays[0].builder();
  return builder.emit_many(name, operands, types, attributes, builder.region(parameters, combine));
}

void fill_defaults(Window& window, size_t rank) {
  for (Dims* ones : {&window.strides, &window.input_dilation, &window.window_dilation}) {
    ones->resize(rank, 1);
  }
  window.low.resize(rank, 0);
  window.high.resize(rank, 0);
}

int64_t dilated(int64_t size, int64_t dilation) {
  return size == 0 ? 0 : (size - 1) * dilation + 1;
}

int64_t window_count(const Window& window, int64_t axis, int64_t input, int64_t size) {
  const int64_t room = window.low[axis] + dilated(input, window.input_dilation[axis]) +
                       window.high[axis] - dilated(size, window.window_dilation[axis]);
  return room < 0 ? 0 : room / window.strides[axis] + 1;
}

std::string strides_and_padding(const Window& window) {
  const std::string pairs = join(range(0, std::ssize(window.low)), ", ", [&](int64_t axis) {
    return str_cat('[', window.low[axis], ", ", window.high[axis], ']');
  });
  return str_cat("window_strides = ", array_attribute(window.strides), ", padding = dense<[", pairs,
                 "]> : tensor<", window.low.size(), "x2xi64>");
}

// Such as "[b, f, 0, 1]".
std::string layout_of(ConvolutionAxes axes, int64_t rank, const char* batch, const char* feature) {
  int64_t spatial = 0;
  const std::string labels = join(range(0, rank), ", ", [&](int64_t axis) -> std::string {
    if (axis == axes.batch) return batch;
    return axis == axes.feature ? feature : std::to_string(spatial++);
  });
  return '[' + labels + ']';
}

DType unsigned_of_size(int64_t bytes) {
  if (bytes <= 2) return bytes == 1 ? DType::kU8 : DType::kU16;
  return bytes == 4 ? DType::kU32 : DType::kU64;
}

std::string row_major_layout(const Type& type) {
  Dims minor_to_major = range(0, type.rank());
  std::ranges::reverse(minor_to_major);
  return str_cat("dense<", type.rank() == 0 ? "" : '[' + join(minor_to_major) + ']', "> : tensor<",
                 type.rank(), "xindex>");
}

std::string row_major_layouts(const Ops& operands, const std::vector<Type>& results) {
  return str_cat("operand_layouts = [",
                 join(operands, ", ", [](Op operand) { return row_major_layout(operand.type()); }),
                 "], result_layouts = [", join(results, ", ", row_major_layout), ']');
}

}  // namespace

Op iota(Builder& builder, const Type& type, int64_t axis) {
  return builder.emit("stablehlo.iota", {}, type, str_cat("iota_dimension = ", axis, " : i64"));
}

Op reverse(Op x, const Dims& axes) {
  if (axes.empty()) return x;
  return x.builder().emit("stablehlo.reverse", {x}, x.type(),
                          "dimensions = " + array_attribute(axes));
}

Op concatenate(const Ops& parts, int64_t axis) {
  if (parts.size() == 1) return parts[0];
  if (parts.at(0).dtype() == DType::kBF16 && !parts[0].builder().target.is_accelerator) {
    Ops moved;
    for (Op part : parts) moved.push_back(for_moving(part));
    return bitcast(concatenate(moved, axis), DType::kBF16);
  }
  Type type = parts.at(0).type();
  type.dims.at(axis) = 0;
  for (Op part : parts) type.dims[axis] += part.dim(axis);
  return parts[0].builder().emit("stablehlo.concatenate", parts, type,
                                 str_cat("dimension = ", axis, " : i64"));
}

Op slice(Op x, const Dims& starts, const Dims& limits, Dims strides) {
  strides.resize(x.rank(), 1);
  Dims dims;
  for (int64_t i = 0; i < x.rank(); ++i) {
    dims.push_back((limits[i] - starts[i] + strides[i] - 1) / strides[i]);
  }
  if (dims == x.dims()) return x;
  return x.builder().emit("stablehlo.slice", {x}, {x.dtype(), dims},
                          str_cat("start_indices = ", array_attribute(starts),
                                  ", limit_indices = ", array_attribute(limits),
                                  ", strides = ", array_attribute(strides)));
}

Op slice_axis(Op x, int64_t axis, int64_t start, int64_t length) {
  Dims starts(x.rank(), 0);
  Dims limits = x.dims();
  starts.at(axis) = start;
  limits.at(axis) = start + length;
  return slice(x, starts, limits);
}

Op pad(Op x, Op filler, const Dims& low, const Dims& high, Dims interior) {
  interior.resize(x.rank(), 0);
  const Dims none(x.rank(), 0);
  if (low == none && high == none && interior == none) return x;
  Dims dims;
  for (int64_t i = 0; i < x.rank(); ++i) {
    dims.push_back(low[i] + dilated(x.dim(i), interior[i] + 1) + high[i]);
  }
  return x.builder().emit("stablehlo.pad", {x, filler}, {x.dtype(), dims},
                          str_cat("edge_padding_low = ", array_attribute(low),
                                  ", edge_padding_high = ", array_attribute(high),
                                  ", interior_padding = ", array_attribute(interior)));
}

Op dynamic_slice(Op x, const Ops& starts, const Dims& sizes) {
  if (sizes == x.dims()) return x;
  Ops operands = {x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder().emit("stablehlo.dynamic_slice", operands, {x.dtype(), sizes},
                          "slice_sizes = " + array_attribute(sizes));
}

Op dynamic_update_slice(Op x, Op update, const Ops& starts) {
  if (update.dims() == x.dims()) return update;
  Ops operands = {x, materialized(update)};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder().emit("stablehlo.dynamic_update_slice", operands, x.type());
}

Op for_moving(Op x) {
  const bool is_at_risk = x.dtype() == DType::kBF16 && !x.builder().target.is_accelerator;
  return is_at_risk ? bitcast(x, DType::kU16) : x;
}

// XLA miscompiles a chain of bitcasts that change the width, so that part is done by shifting.
Op bitcast(Op x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const int64_t from = size_of(x.dtype());
  const int64_t to = size_of(dtype);
  if (from == to) return emit_elementwise("stablehlo.bitcast_convert", {x}, dtype);
  x = bitcast(x, unsigned_of_size(from));
  const DType wide = unsigned_of_size(std::max(from, to));
  const int64_t parts = std::max(from, to) / std::min(from, to);
  const Op shifts =
      iota(x.builder(), {wide, {parts}}, 0) * x.builder().integer(8 * std::min(from, to), wide);
  if (from > to) {
    const Op lowered = binary("stablehlo.shift_right_logical", keep_axes(x, {x.rank()}), shifts);
    return bitcast(convert(lowered, unsigned_of_size(to)), dtype);
  }
  const Op raised = binary("stablehlo.shift_left", convert(x, wide), shifts);
  return bitcast(hlo::reduce(raised, x.builder().integer(0, wide), {x.rank() - 1}, std::bit_or<>()),
                 dtype);
}

Op gather(Op x, Op indices) {
  const int64_t indexed = indices.dim(-1);
  const int64_t batch = indices.rank() - 1;
  const Dims rest = pick(x.dims(), range(indexed, x.rank()));
  const Type type{x.dtype(), joined(pick(indices.dims(), range(0, batch)), rest)};
  if (x.numel() == 0 || type.numel() == 0) return full(x.builder(), type, 0);
  // Else whatever makes an element would be done again for each index that names it.
  if (type.numel() > x.numel() && !x.is_constant()) x = materialized(x);
  const std::string leading = join(range(0, indexed));
  return x.builder().emit(
      "stablehlo.gather", {x, indices}, type,
      str_cat("dimension_numbers = #stablehlo.gather<offset_dims = [",
              join(range(batch, type.rank())), "], collapsed_slice_dims = [", leading,
              "], start_index_map = [", leading, "], index_vector_dim = ", batch,
              ">, slice_sizes = ", array_attribute(joined(Dims(indexed, 1), rest))));
}

Op scatter(Op x, Op indices, Op updates, const Combine& combine) {
  if (x.numel() == 0 || updates.numel() == 0) return x;
  if (const int64_t partitions = x.builder().target.partitions) {
    // The partitioner aborts if it pads indices that are not int32.
    if (std::ranges::max(x.dims()) <= INT32_MAX) indices = convert(indices, DType::kI32);
    // It also applies the padding of uneven shards that have replicas, so none may be uneven.
    const Dims sizes = pick(indices.dims(), range(0, indices.rank() - 1));
    if (std::ranges::any_of(sizes, [&](int64_t size) { return size % partitions != 0; })) {
      const int64_t count = product(sizes);
      const auto as_rows = [&](Op array, double filler) {
        const Dims row = pick(array.dims(), range(std::ssize(sizes), array.rank()));
        const Op rows = reshape(array, joined({count}, row));
        if (count % partitions == 0) return rows;
        const Type padding{array.dtype(), joined({partitions - count % partitions}, row)};
        return concatenate({rows, full(x.builder(), padding, filler)}, 0);
      };
      indices = as_rows(indices, -1);
      updates = as_rows(updates, 0);
    }
    Dims even_axes = range(0, updates.rank());
    std::erase_if(even_axes, [&](int64_t axis) { return updates.dim(axis) % partitions != 0; });
    updates = kept_whole(updates, even_axes);
  }
  const int64_t batch = indices.rank() - 1;
  const std::string leading = join(range(0, indices.dim(-1)));
  return x.builder().emit(
      "stablehlo.scatter", {x, indices, updates}, x.type(),
      str_cat("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [",
              join(range(batch, updates.rank())), "], inserted_window_dims = [", leading,
              "], scatter_dims_to_operand_dims = [", leading, "], index_vector_dim = ", batch, ">"),
      x.builder().region({{x.dtype(), {}}, {x.dtype(), {}}},
                         [&](const Ops& pair) { return Ops{combine(pair[0], pair[1])}; }));
}

Ops reduce(const Ops& arrays, const Ops& identities, const Dims& axes, const CombineMany& combine) {
  if (axes.empty()) return arrays;
  const Dims dims = pick(arrays[0].dims(), other_axes(arrays[0].rank(), axes));
  if (arrays[0].builder().target.partitions != 0) {
    const std::vector<Dims> groups = unmerged_sizes(arrays[0]);
    if (const Dims parts = concatenated(groups); parts != arrays[0].dims()) {
      Ops each = arrays;
      for (Op& x : each) x = reshape(x, parts);
      each = emit_reduction("stablehlo.reduce", each, identities,
                            pick(parts, other_axes(std::ssize(parts), parts_of(groups, axes))),
                            "dimensions = " + array_attribute(parts_of(groups, axes)), combine);
      for (Op& x : each) x = reshape(x, dims);
      return each;
    }
  }
  return emit_reduction("stablehlo.reduce", arrays, identities, dims,
                        "dimensions = " + array_attribute(axes), combine);
}

Op reduce(Op x, Op identity, const Dims& axes, const Combine& combine) {
  return hlo::reduce(Ops{x}, Ops{identity}, axes,
                     [&](const Ops& pair) { return Ops{combine(pair[0], pair[1])}; })[0];
}

Op reduce_sum(Op x, const Dims& axes) {
  return hlo::reduce(x, x.builder().real(0, x.dtype()), axes, std::plus<>());
}

namespace {

// The CPU plugin's all-reduce drops a NaN, or keeps it, by the order in which devices arrive.
Op keeping_nan(Op extreme, Op x, const Dims& axes) {
  if (x.builder().target.partitions == 0 || !is_float(x.dtype()) || axes.empty()) return extreme;
  return select(reduce_max(ne(x, x), axes), x.builder().real(NAN, x.dtype()), extreme);
}

}  // namespace

Op reduce_max(Op x, const Dims& axes) {
  return keeping_nan(hlo::reduce(x, lowest(x.builder(), x.dtype()), axes, maximum), x, axes);
}

Op reduce_min(Op x, const Dims& axes) {
  return keeping_nan(hlo::reduce(x, highest(x.builder(), x.dtype()), axes, minimum), x, axes);
}

Op keep_axes(Op reduced, const Dims& axes) {
  Dims dims(reduced.rank() + axes.size(), 1);
  const Dims kept = other_axes(std::ssize(dims), axes);
  for (int64_t i = 0; i < reduced.rank(); ++i) dims[kept[i]] = reduced.dim(i);
  return reshape(reduced, dims);
}

Ops reduce_window(const Ops& arrays, const Ops& identities, const Dims& sizes, Window window,
                  const CombineMany& combine) {
  fill_defaults(window, sizes.size());
  Dims dims;
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    dims.push_back(window_count(window, i, arrays[0].dim(i), sizes[i]));
  }
  return emit_reduction(
      "stablehlo.reduce_window", arrays, identities, dims,
      str_cat("window_dimensions = ", array_attribute(sizes), ", ", strides_and_padding(window),
              ", base_dilations = ", array_attribute(window.input_dilation),
              ", window_dilations = ", array_attribute(window.window_dilation)),
      combine);
}

Op sum_window(Op x, const Dims& sizes, const Window& window) {
  return reduce_window({x}, {x.builder().real(0, x.dtype())}, sizes, window,
                       [](const Ops& pair) { return Ops{pair[0] + pair[1]}; })[0];
}

Op dot_general(Op a, Op b, const Dims& a_contracted, const Dims& b_contracted, const Dims& batch,
               bool rounds) {
  if (a.dtype() != b.dtype()) {
    throw std::invalid_argument(str_cat("expected factors of one dtype, got ", name_of(a.dtype()),
                                        " and ", name_of(b.dtype())));
  }
  const Dims a_free = pick(a.dims(), other_axes(a.rank(), joined(batch, a_contracted)));
  const Dims b_free = pick(b.dims(), other_axes(b.rank(), joined(batch, b_contracted)));
  return a.builder().emit(
      "stablehlo.dot_general", {a, b},
      {rounds ? a.dtype() : math_type_of(a.dtype()),
       joined(joined(pick(a.dims(), batch), a_free), b_free)},
      str_cat("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [", join(batch),
              "], rhs_batching_dimensions = [", join(batch), "], lhs_contracting_dimensions = [",
              join(a_contracted), "], rhs_contracting_dimensions = [", join(b_contracted), "]>, ",
              precision_for(a)));
}

namespace {

// cuDNN has no convolution of integers, so each tap of the kernel is a product of its own. Integers
// have no gradient, so samples come first, and are not grouped.
Op convolution_by_taps(Op x, Op kernel, const Convolution& how, const Dims& dims) {
  const Window& window = how.window;
  const int64_t groups = how.feature_groups;
  const Dims sizes = pick(kernel.dims(), range(2, x.rank()));
  const Dims places = pick(dims, range(2, x.rank()));
  Dims gaps = {0, 0};
  for (int64_t dilation : window.input_dilation) gaps.push_back(dilation - 1);
  const Op padded = pad(x, x.builder().integer(0, x.dtype()), joined({0, 0}, window.low),
                        joined({0, 0}, window.high), gaps);
  const Op taps =
      transpose(kernel, joined({how.kernel.batch, how.kernel.feature}, range(2, x.rank())));
  const int64_t inputs = x.dim(1) / groups;
  const Op weights = reshape(taps, {groups, dims[1] / groups, inputs, product(sizes)});
  Op sums = full(x.builder(), {x.dtype(), {groups, dims[1] / groups, dims[0], product(places)}}, 0);
  for (int64_t tap = 0; tap < product(sizes); ++tap) {
    Dims starts(x.rank());
    Dims limits = padded.dims();
    for (int64_t i = x.rank() - 3, rest = tap; i >= 0; rest /= sizes[i--]) {
      starts[i + 2] = rest % sizes[i] * window.window_dilation[i];
      limits[i + 2] = starts[i + 2] + dilated(places[i], window.strides[i]);
    }
    const Op met = reshape(slice(padded, starts, limits, joined({1, 1}, window.strides)),
                           {dims[0], groups, inputs, product(places)});
    const Op weight = reshape(slice_axis(weights, 3, tap, 1), pick(weights.dims(), {0, 1, 2}));
    sums = sums + dot_general(weight, transpose(met, {1, 0, 2, 3}), {2}, {2}, {0});
  }
  return reshape(transpose(sums, {2, 0, 1, 3}), dims);
}

}  // namespace

Op convolution(Op x, Op kernel, Convolution how) {
  const int64_t rank = x.rank();
  const auto spatial = [&](ConvolutionAxes axes) {
    return other_axes(rank, {axes.batch, axes.feature});
  };
  fill_defaults(how.window, rank - 2);
  Dims dims(rank);
  dims[how.output.batch] = x.dim(how.input.batch) / how.batch_groups;
  dims[how.output.feature] = kernel.dim(how.kernel.batch);
  for (int64_t i = 0; i < rank - 2; ++i) {
    dims[spatial(how.output)[i]] = window_count(how.window, i, x.dim(spatial(how.input)[i]),
                                                kernel.dim(spatial(how.kernel)[i]));
  }
  if (x.builder().target.is_accelerator && is_integer(x.dtype()) && product(dims) != 0)
    return convolution_by_taps(x, kernel, how, dims);
  // The partitioner gets some divisions of channels and pixels wrong, so only samples are divided.
  const bool sums_samples = how.input.batch != 0;
  const Op result = x.builder().emit(
      "stablehlo.convolution",
      {kept_whole(x, {0}), kept_whole(kernel, sums_samples ? Dims{0} : Dims())}, {x.dtype(), dims},
      str_cat("dimension_numbers = #stablehlo.conv<", layout_of(how.input, rank, "b", "f"), "x",
              layout_of(how.kernel, rank, "o", "i"), "->", layout_of(how.output, rank, "b", "f"),
              ">, ", strides_and_padding(how.window),
              ", lhs_dilation = ", array_attribute(how.window.input_dilation),
              ", rhs_dilation = ", array_attribute(how.window.window_dilation),
              ", feature_group_count = ", how.feature_groups,
              " : i64, batch_group_count = ", how.batch_groups, " : i64, ", precision_for(x)));
  return kept_whole(result, sums_samples ? Dims() : Dims{0});
}

Ops custom_call(const Ops& operands, const CustomCall& call) {
  int64_t& kernel_bytes = operands[0].builder().kernel_bytes;
  kernel_bytes = std::max(kernel_bytes, call.workspace_bytes);
  const std::string aliases =
      join(call.operand_to_result_aliases, ", ", [&](std::pair<int, int> alias) {
        return str_cat("#stablehlo.output_operand_alias<output_tuple_indices = [",
                       call.results.size() == 1 ? "" : std::to_string(alias.second),
                       "], operand_index = ", alias.first, ", operand_tuple_indices = []>");
      });
  const Ops results = operands.at(0).builder().emit_many(
      "stablehlo.custom_call", operands, call.results,
      str_cat("call_target_name = \"", call.target, "\", api_version = 4 : i32, backend_config = {",
              call.config.empty() ? "" : "config = " + array_attribute(call.config),
              "}, has_side_effect = ", call.has_side_effect ? "true" : "false",
              ", output_operand_aliases = [", aliases, "], ",
              row_major_layouts(operands, call.results)));
  for (Op result : results) result.is_linear() = true;
  return results;
}

Ops custom_call_with_text(std::string_view target, const Ops& operands,
                          const std::vector<Type>& results, std::string_view config) {
  return operands.at(0).builder().emit_many(
      "stablehlo.custom_call", operands, results,
      str_cat("call_target_name = ", string_literal(target),
              ", api_version = 2 : i32, backend_config = ", string_literal(config), ", ",
              row_major_layouts(operands, results)));
}

}  // namespace torch_pjrt::hlo
