// The part of torch_pjrt._C that measures memory, and recovers from running out.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "pjrt/host_memory.h"
#include "python/bindings.h"
#include "runtime/runtime.h"
#include "tensor/tensor.h"

namespace py = pybind11;

namespace torch_pjrt::python {

using runtime::Runtime;

void bind_memory(py::module_& module) {
  module.def(
      "memory",
      [] {
        Runtime::get().wait();
        const pjrt::Memory& memory = Runtime::get().client().memory();
        return std::tuple(memory.used(), memory.peak(), memory.limit());
      },
      WithoutGil());
  module.def("reset_peak_memory", [] {
    if (Runtime* runtime = Runtime::if_running()) runtime->client().memory().reset_peak();
  });
  module.def(
      "trim_memory",
      [] {
        pjrt::trim_pool();
        pjrt::trim_heap();
      },
      WithoutGil());
  module.def("inject_refusals", [](int64_t skipped, int64_t count) {
    return Runtime::get().client().memory().inject_refusals(skipped, count);
  });
  module.def("is_short_of_memory", [] {
    return std::ranges::any_of(Runtime::of_this_rank(), &Runtime::is_short_of_memory);
  });
  module.def("begin_transaction", [] {
    static std::atomic<int64_t> count = 0;
    trace::UserThread& thread = *trace::UserThread::current();
    return std::pair(thread.transaction = ++count, thread.admitted_transaction.load());
  });
  module.def("is_lost", [](const at::Tensor& tensor) {
    const DeviceScope scope = tensor::on_device_of(tensor);
    return Runtime::get().tape().holds_lost_value(tensor::storage_of(tensor));
  });
  module.def("end_transaction", [] { trace::UserThread::current()->transaction = 0; });
  module.def(
      "fence",
      [](const std::vector<at::Tensor>& tensors) {
        for (const at::Tensor& tensor : tensors) {
          const DeviceScope scope = tensor::on_device_of(tensor);
          Runtime::get().tape().fence(tensor::storage_of(tensor));
        }
      },
      WithoutGil());
}

}  // namespace torch_pjrt::python
