// The part of torch_pjrt._C that says how the devices start, and which of them a thread uses.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "cpu/registration.h"
#include "dispatch/precision.h"
#include "distributed/backend.h"
#include "interpret/hooks.h"
#include "python/bindings.h"
#include "runtime/runtime.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"

namespace py = pybind11;

namespace torch_pjrt::python {
namespace {

using runtime::Runtime;

template <typename T>
T field(const py::handle& record, const char* name) {
  return record.attr(name).cast<T>();
}

std::optional<compile::DiskCache> disk_cache_of(const py::handle& chosen) {
  if (chosen.is_none()) return std::nullopt;
  return compile::DiskCache{.folder = field<std::string>(chosen, "folder"),
                            .read_only = field<bool>(chosen, "read_only"),
                            .capacity_bytes = field<int64_t>(chosen, "capacity_bytes"),
                            .context = field<std::string>(chosen, "context")};
}

runtime::ExecutorChoice executor_named(const std::string& name) {
  constexpr std::array kNames = {"auto", "compile", "interpret", "verify", "alternate"};
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != kNames.end(), "no executor is named ", name);
  return static_cast<runtime::ExecutorChoice>(found - kNames.begin());
}

// From a torch_pjrt.plugin.Setup.
runtime::Setup setup_of(const py::handle& chosen) {
  const py::object debugging = chosen.attr("debugging");
  runtime::Setup setup{
      .library_path = field<std::string>(chosen, "library_path"),
      .client_options = field<pjrt::ClientOptions>(chosen, "client_options"),
      .environment = field<std::map<std::string, std::string>>(chosen, "environment"),
      .advice = field<std::string>(chosen, "advice"),
      .local_rank = field<std::optional<int64_t>>(chosen, "local_rank"),
      .may_use_cudnn = field<bool>(chosen, "may_use_cudnn"),
      .compile_options = {.overrides = field<pjrt::Options>(chosen, "compile_options"),
                          .target = {.cpu_kernels = field<bool>(chosen, "cpu_kernels"),
                                     .has_amx = field<bool>(chosen, "has_amx")},
                          .source_lines = field<bool>(debugging, "source_lines"),
                          .longest_stage = field<size_t>(chosen, "longest_stage")},
      .tentative_overrides = field<pjrt::Options>(chosen, "tentative_options"),
      .deterministic_overrides = field<pjrt::Options>(chosen, "deterministic_options"),
      .memory_limit = field<std::optional<int64_t>>(chosen, "memory_limit"),
      .host_memory = field<int64_t>(chosen, "host_memory"),
      .pools_memory = field<bool>(chosen, "pools_memory"),
      .cached_programs = field<size_t>(chosen, "cached_programs"),
      .disk_cache = disk_cache_of(chosen.attr("disk_cache")),
      .donates = field<bool>(chosen, "donates"),
      .has_spare_core = field<bool>(chosen, "has_spare_core"),
      .make_observer = observer_factory(debugging),
      .executor = executor_named(field<std::string>(chosen, "executor")),
      .interpreter_hooks = interpret::hooks()};
  if (const py::object store = chosen.attr("store"); !store.is_none()) {
    setup.store = distributed::key_values_at(store.cast<c10::intrusive_ptr<c10d::Store>>());
  }
  for (const py::handle dtype : chosen.attr("missing_dtypes")) {
    setup.missing_dtypes.push_back(tensor::to_dtype(dtype.cast<c10::ScalarType>()));
  }
  return setup;
}

// The functions are leaked, as they are needed until the interpreter is gone.
void set_plugin_chooser(const py::function& choose, const py::function& expect_devices,
                        const py::function& roll_back) {
  Runtime::set_callbacks(
      {.choose_setup =
           [choose = choose.inc_ref()] {
             const py::gil_scoped_acquire gil;
             return setup_of(choose());
           },
       .expect_devices =
           [expect = expect_devices.inc_ref()] {
             const py::gil_scoped_acquire gil;
             return expect().cast<int>();
           },
       .register_kernels = cpu::register_kernels,
       .wants_determinism = [] { return at::globalContext().deterministicAlgorithms(); },
       .check_interrupt = check_interrupt,
       .warn = warn_at_user_line,
       .roll_back =
           [roll_back = roll_back.inc_ref()](const std::vector<int64_t>& cancelled) {
             const py::gil_scoped_acquire gil;
             roll_back(cancelled);
           }});
}

void set_disk_cache(const py::object& chosen) {
  const std::optional<compile::DiskCache> cache = disk_cache_of(chosen);
  const py::gil_scoped_release release;
  for (Runtime* runtime : Runtime::of_this_rank()) runtime->set_disk_cache(cache);
}

}  // namespace

void check_interrupt() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void bind_devices(py::module_& module) {
  module.def("set_plugin_chooser", set_plugin_chooser);
  module.def(
      "set_executor",
      [](const std::string& name) { Runtime::get().set_executor(executor_named(name)); },
      WithoutGil());
  module.def("set_precision", [](std::optional<int> level) {
    dispatch::override_precision(level ? std::optional(static_cast<hlo::Precision>(*level))
                                       : std::nullopt);
  });
  module.def("is_cpu", [] { return Runtime::get().client().is_cpu(); }, WithoutGil());
  module.def("set_disk_cache", set_disk_cache);
  module.def("device_count", Runtime::device_count, WithoutGil());
  module.def("current_device", [] { return current_device; });
  module.def(
      "set_device",
      [](c10::DeviceIndex index) { current_device = tensor::checked_index({at::kXLA, index}); },
      WithoutGil());
  module.def("set_ranks_are_threads", distributed::set_ranks_are_threads);
}

}  // namespace torch_pjrt::python
