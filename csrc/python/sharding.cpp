#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/fsdp.h"
#include "python/bindings.h"
#include "tensor/resize.h"

namespace torch_pjrt::python {

void bind_sharding(pybind11::module_& module) {
  module.def("resize_storage", tensor::resize_storage, WithoutGil());
  module.def(
      "hold_collectives_for",
      [](const std::vector<at::Tensor>& tensors) { distributed::hold_collectives_for(tensors); },
      WithoutGil());
}

}  // namespace torch_pjrt::python
