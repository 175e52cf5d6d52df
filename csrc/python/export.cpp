#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "device/export.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pjrt::python {

void bind_export(py::module_& module) {
  py::class_<device::Exported>(module, "Exported")
      .def_readonly("stablehlo", &device::Exported::stablehlo)
      .def_readonly("constants", &device::Exported::constants)
      .def_readonly("random_draws", &device::Exported::random_draws)
      .def_readonly("written_arguments", &device::Exported::written_arguments);
  module.def("export_function", device::export_function, WithoutGil());
  py::class_<device::ImportedProgram>(module, "ImportedProgram")
      .def(py::init<const std::string&>(), WithoutGil())
      .def("run", &device::ImportedProgram::run, WithoutGil());
}

}  // namespace torch_pjrt::python
