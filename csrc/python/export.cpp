#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "capture/export.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pjrt::python {

void bind_export(py::module_& module) {
  py::class_<capture::Exported>(module, "Exported")
      .def_readonly("stablehlo", &capture::Exported::stablehlo)
      .def_readonly("constants", &capture::Exported::constants)
      .def_readonly("random_draws", &capture::Exported::random_draws)
      .def_readonly("written_arguments", &capture::Exported::written_arguments);
  module.def("export_function", capture::export_function, WithoutGil());
  py::class_<capture::ImportedProgram>(module, "ImportedProgram")
      .def(py::init<const std::string&>(), WithoutGil())
      .def("run", &capture::ImportedProgram::run, WithoutGil());
}

}  // namespace torch_pjrt::python
