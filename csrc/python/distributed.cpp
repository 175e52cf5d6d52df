// The part of torch_pjrt._C that makes process groups.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/backend.h"
#include "distributed/world_group.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pjrt::python {

void bind_distributed(py::module_& module) {
  using distributed::Backend;
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, const std::string& name,
                       int64_t rank, const Dims& members, std::chrono::milliseconds timeout,
                       const distributed::GlooFactory& make_gloo) {
        const py::gil_scoped_release release;
        return c10::make_intrusive<Backend>(
            transport::Membership{name, rank, members, transport::bounded(timeout)},
            distributed::rendezvous_at(store, make_gloo, check_interrupt));
      }))
      .def("_get_sequence_number_for_group", &Backend::getSequenceNumberForGroup)
      .def_property_readonly("local_size", &Backend::local_size)
      .def_property_readonly("sharing_failure", &Backend::sharing_failure);
  module.def("set_world_group_finder", [](const py::function& find) {
    distributed::set_world_group_finder([find = find.inc_ref()] {
      const py::gil_scoped_acquire gil;
      return find().cast<std::string>();
    });
  });
  module.def("close_all_groups", distributed::close_all_groups, WithoutGil());
}

}  // namespace torch_pjrt::python
