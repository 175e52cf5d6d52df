#include "graph/storage_templates.h"

#include <span>

#include "base/process.h"
#include "graph/views.h"
#include "hlo/arrays.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::graph {
namespace {

using hlo::Ops;

enum class Kind : uint8_t { kZeros, kUpdate, kJoin, kCopy, kScalar, kFence };

Geometry flat(DType dtype, int64_t bytes) {
  return Geometry::contiguous({dtype, {bytes / size_of(dtype)}});
}

Words key_of(Kind kind, std::span<const Type> types) {
  Words key = {static_cast<int64_t>(kind)};
  for (const Type& type : types) {
    key.insert(key.end(), {static_cast<int64_t>(type.dtype), type.numel()});
  }
  return key;
}

template <typename Make>
TemplatePtr cached(const Words& key, Make make) {
  return immortal<WordCache<TemplatePtr>>().find_or_make(
      key, [&] { return std::make_shared<const Template>(make()); });
}

}  // namespace

TemplatePtr zeros_template(const Type& type) {
  return cached(key_of(Kind::kZeros, {&type, 1}), [&] {
    const Geometry result = flat(type.dtype, type.bytes());
    return Template{.name = "zeros",
                    .results = {result},
                    .emit = [type = result.type()](Emission& emission, const Ops&, const Ops&) {
                      return Ops{hlo::full(emission.builder, type, 0)};
                    }};
  });
}

TemplatePtr update_template(const Type& whole, const Geometry& view) {
  Words key = key_of(Kind::kUpdate, {&whole, 1});
  view.append_to(key);
  return cached(key, [&] {
    return Template{
        .name = "update",
        .operands = {flat(whole.dtype, whole.bytes()), Geometry::contiguous(view.stored)},
        .results = {flat(dtype_after_write(whole.dtype, view.dtype), whole.bytes())},
        .emit = [view](Emission&, const Ops& operands, const Ops& scalars) {
          const hlo::Op update = transpose(operands[1], inverse_permutation(view.stored_order));
          return Ops{flatten(write_view(operands[0], view, scalars[0], update))};
        }};
  });
}

TemplatePtr join_template(const std::vector<Type>& pieces) {
  return cached(key_of(Kind::kJoin, pieces), [&] {
    Template join{.name = "join", .concatenates = true};
    DType dtype = pieces[0].dtype;
    int64_t bytes = 0;
    for (const Type& piece : pieces) {
      join.operands.push_back(flat(piece.dtype, piece.bytes()));
      if (piece.dtype != dtype) dtype = DType::kU8;
      bytes += piece.bytes();
    }
    join.results = {flat(dtype, bytes)};
    join.emit = [dtype](Emission&, const Ops& operands, const Ops&) {
      Ops parts;
      for (hlo::Op piece : operands) parts.push_back(flatten(reinterpret(piece, dtype)));
      return Ops{concatenate(parts, 0)};
    };
    return join;
  });
}

TemplatePtr copy_template(const Geometry& from, const Geometry& to) {
  Words key = key_of(Kind::kCopy, {});
  from.append_to(key);
  to.append_to(key);
  return cached(key, [&] {
    return Template{.name = "copy",
                    .operands = {from},
                    .results = {to},
                    .emit = [](Emission&, const Ops& operands, const Ops&) { return operands; },
                    .concatenates = true};
  });
}

TemplatePtr scalar_template(DType dtype) {
  const Type type{dtype, {}};
  return cached(key_of(Kind::kScalar, {&type, 1}), [&] {
    return Template{.name = "scalar",
                    .results = {Geometry::contiguous(type)},
                    .emit = [dtype](Emission&, const Ops&, const Ops& scalars) {
                      return Ops{convert(scalars[0], dtype)};
                    }};
  });
}

TemplatePtr fence_template(const Type& whole) {
  return cached(key_of(Kind::kFence, {&whole, 1}), [&] {
    const Geometry array = flat(whole.dtype, whole.bytes());
    const auto emit = [](Emission& emission, Ops operands, const Ops&) {
      if (emission.latest) operands.push_back(slice_axis(flatten(emission.latest), 0, 0, 1));
      if (emission.builder.host_kernels) {
        return hlo::custom_call(operands, {kFenceFunction, {}, {operands[0].type()}, {{0, 0}}});
      }
      std::vector<Type> types;
      for (hlo::Op operand : operands) types.push_back(operand.type());
      return emission.builder.emit_many("stablehlo.optimization_barrier", operands, types);
    };
    return Template{
        .name = "fence", .operands = {array}, .results = {array}, .emit = emit, .is_fence = true};
  });
}

}  // namespace torch_pjrt::graph
