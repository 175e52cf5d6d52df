#include "compile/program_text.h"

#include "hlo/arrays.h"

namespace torch_pjrt::compile {

ProgramText write_program(const ir::Computation& computation, const CompileOptions& options) {
  ir::LoweringContext context(options.target);
  context.source_lines = options.source_lines;
  hlo::Builder& builder = context.builder;
  hlo::Ops arrays;
  for (const auto& [type, donated_to] : computation.inputs)
    arrays.push_back(builder.parameter(type, donated_to));
  hlo::Ops numbers;
  for (DType dtype : computation.parameters) numbers.push_back(builder.parameter({dtype, {}}));
  hlo::Ops results = computation.lower(context, arrays, numbers);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = reshape(results[i], computation.outputs[i].type.dims);
  if (context.error_word) results.push_back(context.error_word);
  return {builder.finish(results), std::move(context.errors), builder.kernel_bytes};
}

}  // namespace torch_pjrt::compile
