// The part of torch_pjrt._C that compiles a step for devices that are not there.
#include <pybind11/stl.h>

#include <numeric>

#include "compile/partitioning.h"
#include "pjrt/topology.h"
#include "python/bindings.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace torch_pjrt::python {
namespace {

// A step as an accelerator would be given it.
struct WithdrawnStep {
  explicit WithdrawnStep(size_t longest_stage) {
    const ir::Computation whole = runtime::Runtime::get().withdraw_pending();
    if (whole.graph.nodes.empty()) return;
    compile::CompileOptions options{.target = {.is_accelerator = true},
                                    .longest_stage = longest_stage};
    const size_t packed_count = whole.parameters.size();
    if (whole.is_partitioned()) {
      const compile::Compiler& prober = runtime::Runtime::get().compiler();
      partitions = prober.devices.count();
      options = for_partitions(options, partitions);
      stages = partition(whole, options, prober);
      for (const compile::Stage& stage : stages.stages)
        texts.push_back(write_partitioned(stage, options, packed_count).stablehlo);
    } else {
      stages = divide_into_stages(whole, options);
      for (const compile::Stage& stage : stages.stages)
        texts.push_back(write_program(stage.computation, options, packed_count).stablehlo);
    }
    argument_bytes = std::reduce(stages.slot_bytes.begin(),
                                 stages.slot_bytes.begin() + std::ssize(whole.inputs));
  }

  compile::Stages stages;
  std::vector<std::string> texts;
  int64_t argument_bytes = 0;
  int64_t partitions = 1;
};

}  // namespace

void bind_analysis(py::module_& module) {
  module.def(
      "set_analyzing", [](bool is_on) { runtime::Runtime::get().set_analyzing(is_on); },
      WithoutGil());
  py::class_<WithdrawnStep>(module, "WithdrawnStep")
      .def(py::init<size_t>(), WithoutGil())
      .def_readonly("partitions", &WithdrawnStep::partitions)
      .def_readonly("texts", &WithdrawnStep::texts)
      .def_readonly("argument_bytes", &WithdrawnStep::argument_bytes)
      .def("memory_need", [](const WithdrawnStep& step, const Dims& scratch_bytes) {
        const compile::MemoryNeed need = step.stages.memory_need(scratch_bytes);
        return std::pair(need.bytes, need.scratch_bytes);
      });
  py::class_<pjrt::Topology>(module, "Topology")
      .def(py::init<const std::string&, const pjrt::ClientOptions&>(), WithoutGil())
      .def(
          "compile",
          [](const pjrt::Topology& topology, const std::string& stablehlo,
             const pjrt::Options& overrides, int64_t partitions) {
            const auto partitioning =
                partitions > 1 ? std::optional(pjrt::Partitioning()) : std::nullopt;
            return topology.compile(stablehlo, pjrt::encode_compile_options(
                                                   overrides, range(0, partitions), partitioning));
          },
          WithoutGil());
}

}  // namespace torch_pjrt::python
