#include "ir/storage_primitives.h"

#include <cstring>
#include <span>

#include "base/process.h"
#include "hlo/arrays.h"
#include "hlo/elementwise.h"
#include "hlo/partitioning.h"
#include "ir/views.h"

namespace torch_pjrt::ir {
namespace {

using hlo::Ops;

enum class Purpose : uint8_t { kZeros, kUpdate, kJoin, kCopy, kScalar, kFence };

Geometry flat(DType dtype, int64_t bytes) {
  return Geometry::contiguous({dtype, {bytes / size_of(dtype)}});
}

CacheKey key_of(Purpose kind, std::span<const Type> types) {
  CacheKey key = {static_cast<int64_t>(kind)};
  for (const Type& type : types) {
    key.insert(key.end(), {static_cast<int64_t>(type.dtype), type.numel()});
  }
  return key;
}

const NoDestructor<Cache<PrimitivePtr>> kStoragePrimitives;

template <typename Make, typename Evaluate>
PrimitivePtr cached(const CacheKey& key, Evaluate evaluate, Make make) {
  return kStoragePrimitives->find_or_make(key, [&] {
    Primitive primitive = make();
    primitive.evaluate = evaluate;
    primitive.is_exact = true;
    return intern(std::move(primitive), key);
  });
}

bool evaluate_zeros(Evaluation& call) {
  std::memset(call.allocate(0), 0, call.result_geometries[0].extent);
  return true;
}

bool evaluate_copy(Evaluation& call) {
  call.overwrite(0, 0);
  return true;
}

bool evaluate_join(Evaluation& call) {
  std::byte* next = call.allocate(0);
  for (size_t i = 0; i < call.operands.size(); next += call.operand_geometries[i++].extent) {
    if (call.operands[i].data != next)
      std::memcpy(next, call.operands[i].data, call.operand_geometries[i].extent);
  }
  return true;
}

template <typename Number>
bool evaluate_as(Evaluation& call) {
  const auto value = call.scalars[0].as<Number>();
  std::memcpy(call.allocate(0), &value, sizeof(value));
  return true;
}

bool evaluate_scalar(Evaluation& call) {
  const DType dtype = call.result_geometries[0].dtype;
  if (dtype == DType::kF32) return evaluate_as<float>(call);
  if (dtype == DType::kF64) return evaluate_as<double>(call);
  return dtype == DType::kI64 && evaluate_as<int64_t>(call);
}

}  // namespace

PrimitivePtr zeros_primitive(const Type& type) {
  return cached(key_of(Purpose::kZeros, {&type, 1}), evaluate_zeros, [&] {
    const Geometry result = flat(type.dtype, type.bytes());
    return Primitive{
        .name = "zeros",
        .results = {result},
        .lower = [type = result.type()](LoweringContext& context, const Ops&, const Ops&) {
          return Ops{hlo::full(context.builder, type, 0)};
        }};
  });
}

PrimitivePtr update_primitive(const Type& whole, const Geometry& view) {
  CacheKey key = key_of(Purpose::kUpdate, {&whole, 1});
  view.append_to(key);
  const auto evaluate = [view, stored_strides = view.stored_strides()](Evaluation& call) {
    const int64_t size = size_of(view.dtype);
    copy_strided(call.overwrite(0, 0) + call.scalars[0].bits * size, view.strides,
                 call.operands[1].data, stored_strides, view.sizes, size);
    return true;
  };
  return cached(key, evaluate, [&] {
    return Primitive{
        .name = "update",
        .operands = {flat(whole.dtype, whole.bytes()), Geometry::contiguous(view.stored)},
        .results = {flat(dtype_after_write(whole.dtype, view.dtype), whole.bytes())},
        .lower =
            [view](LoweringContext&, const Ops& operands, const Ops& scalars) {
              const hlo::Op update = transpose(operands[1], inverse_permutation(view.stored_order));
              return Ops{flatten(write_view(operands[0], view, scalars[0], update))};
            },
        .works_in_place = true};
  });
}

PrimitivePtr join_primitive(const std::vector<Type>& pieces) {
  return cached(key_of(Purpose::kJoin, pieces), evaluate_join, [&] {
    Primitive join{.name = "join", .kind = Primitive::Kind::kConcatenate, .is_join = true};
    DType dtype = pieces[0].dtype;
    int64_t bytes = 0;
    for (const Type& piece : pieces) {
      join.operands.push_back(flat(piece.dtype, piece.bytes()));
      if (piece.dtype != dtype) dtype = DType::kU8;
      bytes += piece.bytes();
    }
    join.results = {flat(dtype, bytes)};
    join.lower = [dtype](LoweringContext&, const Ops& operands, const Ops&) {
      const Type row = before_reshape(operands[0]).type();
      const auto is_row = [&](hlo::Op piece) { return before_reshape(piece).type() == row; };
      const bool stacks =
          operands[0].builder().target.partitions != 0 && std::ranges::all_of(operands, is_row);
      Ops parts;
      if (stacks) {
        for (hlo::Op piece : operands) parts.push_back(reshape(piece, joined({1}, row.dims)));
        return Ops{flatten(concatenate(parts, 0))};
      }
      for (hlo::Op piece : operands) parts.push_back(flatten(reinterpret(piece, dtype)));
      return Ops{concatenate(parts, 0)};
    };
    return join;
  });
}

PrimitivePtr copy_primitive(const Geometry& from, const Geometry& to) {
  CacheKey key = key_of(Purpose::kCopy, {});
  from.append_to(key);
  to.append_to(key);
  return cached(key, evaluate_copy, [&] {
    return Primitive{
        .name = "copy",
        .kind = Primitive::Kind::kConcatenate,
        .operands = {from},
        .results = {to},
        .lower = [](LoweringContext&, const Ops& operands, const Ops&) { return operands; }};
  });
}

PrimitivePtr scalar_primitive(DType dtype) {
  const Type type{dtype, {}};
  return cached(key_of(Purpose::kScalar, {&type, 1}), evaluate_scalar, [&] {
    return Primitive{.name = "scalar",
                     .results = {Geometry::contiguous(type)},
                     .lower = [dtype](LoweringContext&, const Ops&, const Ops& scalars) {
                       return Ops{convert(scalars[0], dtype)};
                     }};
  });
}

PrimitivePtr fence_primitive(const Type& whole) {
  return cached(key_of(Purpose::kFence, {&whole, 1}), evaluate_copy, [&] {
    const Geometry array = flat(whole.dtype, whole.bytes());
    const auto lower = [](LoweringContext& context, Ops operands, const Ops&) {
      const bool is_partitioned = context.builder.target.partitions != 0;
      if (is_partitioned) operands[0] = before_reshape(operands[0]);
      if (is_partitioned && context.latest && !context.builder.is_in_manual_region)
        operands.push_back(before_rearranging(context.latest));
      if (!is_partitioned && context.latest)
        operands.push_back(slice_axis(flatten(context.latest), 0, 0, 1));
      if (context.builder.target.cpu_kernels) {
        return hlo::custom_call(operands, {kFenceFunction, {}, {operands[0].type()}, {{0, 0}}});
      }
      std::vector<Type> types;
      for (hlo::Op operand : operands) types.push_back(operand.type());
      return Ops{
          flatten(context.builder.emit_many("stablehlo.optimization_barrier", operands, types)[0])};
    };
    return Primitive{.name = "fence",
                     .kind = Primitive::Kind::kFence,
                     .operands = {array},
                     .results = {array},
                     .lower = lower};
  });
}

}  // namespace torch_pjrt::ir
