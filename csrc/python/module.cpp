// torch_pjrt._C. Anything that can wait releases the GIL.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "base/process.h"
#include "device/generator.h"
#include "device/tensor.h"
#include "distributed/backend.h"
#include "graph/metrics.h"
#include "graph/runtime.h"
#include "kernels/kernels.h"

namespace py = pybind11;

namespace torch_pjrt {
namespace {

using graph::Runtime;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void check_interrupt() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  distributed::note_interrupt();
  throw py::error_already_set();
}

void set_plugin_chooser(const py::function& choose) {
  // Leaked, as it is needed until the interpreter is gone.
  const py::handle function = choose.inc_ref();
  const auto choose_plugin = [function] {
    const py::gil_scoped_acquire gil;
    auto [path, client, compile, kernels] =
        function().cast<std::tuple<std::string, pjrt::Options, pjrt::Options, bool>>();
    return graph::Plugin{std::move(path), std::move(client), {std::move(compile), kernels}};
  };
  Runtime::set_host({choose_plugin, kernels::register_kernels, check_interrupt});
}

void sync(bool wait) {
  if (!is_forked_child() && Runtime::if_running() == nullptr) return;
  Runtime& runtime = Runtime::get();
  runtime.cut();
  if (wait) runtime.wait();
  runtime.raise_unreported();
}

void wait(bool raise_errors) {
  Runtime* runtime = Runtime::if_running();
  if (runtime == nullptr) return;
  runtime->wait();
  if (raise_errors) runtime->raise_unreported();
}

void bind_runtime(py::module_& module) {
  module.def("set_plugin_chooser", set_plugin_chooser);
  module.def("is_running", [] { return Runtime::if_running() != nullptr; });
  module.def("is_forked_child", is_forked_child);
  module.def("sync", sync, WithoutGil());
  module.def("wait", wait, WithoutGil());
  module.def("default_generator", [] { return device::default_generator(); });
  module.def(
      "buffer_address",
      [](const at::Tensor& tensor) {
        return Runtime::get().address_of(device::storage_of(tensor));
      },
      WithoutGil());
}

void bind_metrics(py::module_& module) {
  module.def("counters", graph::counter_values);
  module.def("increment", [](const std::string& name) { ++graph::counter(name); });
  module.def("clear_counters", graph::clear_counters);
  module.def("clear_metrics", graph::clear_metrics);
  module.def("metrics", [] {
    py::dict all;
    for (const auto& [name, data] : graph::metric_values()) {
      all[py::str(name)] =
          py::make_tuple(data.count, data.total, py::tuple(py::cast(data.samples)));
    }
    return all;
  });
}

void bind_distributed(py::module_& module) {
  using distributed::Backend;
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, const std::string& name,
                       int64_t rank, const Dims& members, std::chrono::milliseconds timeout,
                       const distributed::GlooFactory& make_gloo) {
        const py::gil_scoped_release release;
        return c10::make_intrusive<Backend>(
            transport::Membership{name, rank, members, timeout},
            distributed::meeting_at(store, make_gloo, check_interrupt));
      }))
      .def_property_readonly("local_size", &Backend::local_size);
  module.def("close_all_groups", distributed::close_all_groups, WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const graph::IndexError& bad_index) {
      PyErr_SetString(PyExc_IndexError, bad_index.what());
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });
  bind_runtime(module);
  bind_metrics(module);
  bind_distributed(module);
}

}  // namespace torch_pjrt
