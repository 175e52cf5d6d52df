#include "compile/program_text.h"

#include <bit>

#include "hlo/arrays.h"
#include "hlo/elementwise.h"

namespace torch_pjrt::compile {
namespace {

hlo::Ops unpacked(hlo::Builder& builder, const std::vector<DType>& dtypes, size_t packed_count) {
  const hlo::Op all = builder.parameter({DType::kI64, {static_cast<int64_t>(packed_count), 2}});
  const hlo::Op own = gather(all, builder.parameter({DType::kI64, {std::ssize(dtypes), 1}}));
  hlo::Ops numbers;
  for (DType given : dtypes) {
    const DType dtype = builder.narrowed(given);
    const int64_t row = std::ssize(numbers);
    const int64_t column = dtype == DType::kF32 ? 1 : 0;
    const hlo::Op word = reshape(slice(own, {row, column}, {row + 1, column + 1}), {});
    numbers.push_back(bitcast(dtype == DType::kF32 ? convert(word, DType::kI32) : word, dtype));
  }
  return numbers;
}

}  // namespace

hlo::Ops add_parameters(hlo::Builder& builder, const ir::Computation& computation,
                        size_t packed_count) {
  if (packed_count != 0 && !computation.parameters.empty())
    return unpacked(builder, computation.parameters, packed_count);
  hlo::Ops numbers;
  for (DType dtype : computation.parameters) numbers.push_back(builder.parameter({dtype, {}}));
  return numbers;
}

ProgramText write_program(const ir::Computation& computation, const CompileOptions& options,
                          size_t packed_count) {
  ir::LoweringContext context(computation.suited(options.target));
  context.source_lines = options.source_lines;
  hlo::Builder& builder = context.builder;
  hlo::Ops arrays;
  for (const ir::Computation::Input& input : computation.inputs)
    arrays.push_back(builder.parameter(input.type, input.donated_to));
  const hlo::Ops numbers = add_parameters(builder, computation, packed_count);
  hlo::Ops results = computation.lower(context, arrays, numbers);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = reshape(results[i], computation.outputs[i].type.dims);
  if (context.error_word) results.push_back(context.error_word);
  return {builder.finish(results), std::move(context.errors), builder.kernel_bytes};
}

Dims packed(std::span<const ir::Scalar> parameters) {
  Dims words;
  for (const ir::Scalar& scalar : parameters)
    words.insert(words.end(), {scalar.bits, std::bit_cast<int32_t>(scalar.as<float>())});
  return words;
}

}  // namespace torch_pjrt::compile
