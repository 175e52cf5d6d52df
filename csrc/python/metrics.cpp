// The part of torch_pjrt._C that reads the counters and metrics.
#include "base/metrics.h"

#include <pybind11/stl.h>

#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pjrt::python {

void bind_metrics(py::module_& module) {
  module.def("counters", counter_values);
  module.def("increment", [](const std::string& name) { ++counter(name); });
  module.def("clear_counters", clear_counters);
  module.def("clear_metrics", clear_metrics);
  module.def("metrics", [] {
    py::dict all;
    for (const auto& [name, data] : metric_values()) {
      all[py::str(name)] =
          py::make_tuple(data.count, data.total, py::tuple(py::cast(data.samples)));
    }
    return all;
  });
}

}  // namespace torch_pjrt::python
