// torch_pjrt._C. Anything that can wait releases the GIL.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdlib>

#include "base/process.h"
#include "python/bindings.h"
#include "runtime/runtime.h"
#include "tensor/errors.h"
#include "tensor/generator.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"
#include "trace/modes.h"

namespace py = pybind11;

namespace torch_pjrt {
namespace {

using python::WithoutGil;

using runtime::Runtime;

void wait(bool raise_errors) {
  for (Runtime* runtime : Runtime::of_this_rank()) {
    runtime->wait();
    if (raise_errors) runtime->raise_unreported();
    runtime->issue_warnings();
  }
}

void raise_errors_of_all_threads() {
  for (Runtime* runtime : Runtime::of_this_rank())
    runtime->raise_unreported(runtime::ErrorLog::Whose::kAnybodys);
}

bool is_stuck_since_interrupt(bool was_interrupted) {
  return std::ranges::any_of(Runtime::of_this_rank(), [&](Runtime* runtime) {
    if (was_interrupted) runtime->note_interrupt();
    return runtime->is_stuck_since_interrupt();
  });
}

// The plugin's static objects must not be destroyed under a program that still runs.
void skip_teardown_at_exit() {
  on_exit(
      [](int status, void* /*argument*/) {
        std::fflush(nullptr);
        std::_Exit(status);
      },
      nullptr);
}

void sync(bool wait, const std::string& cause) {
  if (is_forked_child()) Runtime::get();  // It raises.
  for (Runtime* runtime : Runtime::of_this_rank()) {
    runtime->cut(trace::Cause::here(trace::Cause::kAsked, cause));
  }
  for (Runtime* runtime : Runtime::of_this_rank()) {
    if (wait) runtime->wait();
    runtime->raise_unreported();
    runtime->issue_warnings();
  }
}

void end_step(bool wait, const std::string& cause) {
  static Counter& steps = counter("MarkStep");
  ++steps;
  ++trace::UserThread::current()->syncs;
  sync(wait, cause);
}

// An optimizer's counts, on the host. ATen takes as long to add to one as the device to update a
// small parameter.
void count_steps(const std::vector<at::Tensor>& counts) {
  for (const at::Tensor& count : counts) {
    if (count.is_cpu() && count.scalar_type() == at::kFloat && count.dim() == 0) {
      *count.mutable_data_ptr<float>() += 1;
    } else {
      count.add_(1);
    }
  }
}

void bind_runtime(py::module_& module) {
  module.def("count_steps", count_steps);
  module.def("is_running", [] { return Runtime::if_running() != nullptr; });
  module.def("is_forked_child", is_forked_child);
  // An exit handler written in Python cannot change the exit status.
  module.def("fail_at_exit", [] {
    Py_AtExit([] {
      std::fflush(nullptr);
      std::_Exit(1);
    });
  });
  module.def("skip_teardown_at_exit", skip_teardown_at_exit);
  module.def("is_stuck_since_interrupt", is_stuck_since_interrupt, WithoutGil());
  module.def("raise_errors_of_all_threads", raise_errors_of_all_threads, WithoutGil());
  module.def("end_step", end_step, WithoutGil());
  // Of a variable that is read at every step. `os.environ` takes ten times as long to miss one.
  module.def("is_variable_set", [](const char* name) { return std::getenv(name) != nullptr; });
  module.def("sync_count", [] { return trace::UserThread::current()->syncs.load(); });
  module.def("sync", sync, WithoutGil());
  module.def("wait", wait, WithoutGil());
  module.def("seed_own_devices", tensor::seed_own_devices);
  module.def("continuing_seed", tensor::continuing_seed);
  module.def("default_generator", [] { return tensor::default_generator(); });
  module.def(
      "buffer_address",
      [](const at::Tensor& tensor) {
        const DeviceScope scope = tensor::on_device_of(tensor);
        return Runtime::get().address_of(tensor::storage_of(tensor));
      },
      WithoutGil());
}

void bind_programs(py::module_& module) {
  module.def("is_eager", [] { return trace::is_eager(); });
  module.def("set_eager", trace::set_eager);
  module.def("is_in_region", trace::is_in_region);
  module.def("set_may_cut_anywhere", trace::set_may_cut_anywhere);
  module.def("begin_region", trace::begin_region);
  module.def(
      "end_region",
      [] {
        for (Runtime* runtime : Runtime::of_this_rank())
          trace::add_to_regions(*trace::UserThread::current(), runtime->tape().preview().graph);
        return trace::end_region();
      },
      WithoutGil());
  module.def("compile_pending", [] { Runtime::get().compile_pending(); }, WithoutGil());
  module.def("discard_pending", [] { Runtime::get().discard_pending(); }, WithoutGil());
  module.def(
      "cached_program_count",
      [] {
        size_t count = 0;
        for (Runtime* runtime : Runtime::of_this_rank()) count += runtime->cached_program_count();
        return count;
      },
      WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      tensor::with_torch_errors([&] { std::rethrow_exception(std::move(error)); });
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });
  python::bind_devices(module);
  python::bind_export(module);
  bind_runtime(module);
  bind_programs(module);
  python::bind_memory(module);
  python::bind_debugging(module);
  python::bind_sharding(module);
  python::bind_metrics(module);
  python::bind_analysis(module);
  python::bind_captures(module);
  python::bind_control_flow(module);
  python::bind_spmd(module);
  python::bind_distributed(module);
}

}  // namespace torch_pjrt
