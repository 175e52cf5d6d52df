// The part of torch_pjrt._C that records loops, branches, and ops that the user has spelled.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "capture/bodies.h"
#include "python/bindings.h"
#include "tensor/tensor.h"

namespace py = pybind11;

namespace torch_pjrt::python {
namespace {

using capture::Tensors;
using Geometries = std::vector<ir::Geometry>;
using Shapes = std::vector<std::pair<Dims, c10::ScalarType>>;

std::vector<Type> types_of_shapes(const Shapes& shapes) {
  std::vector<Type> types;
  for (const auto& [dims, dtype] : shapes) types.push_back({tensor::to_dtype(dtype), dims});
  return types;
}

std::pair<ir::Body, Tensors> capture_body(const Shapes& arguments,
                                          const std::function<Tensors(const Tensors&)>& function) {
  auto [body, closure] = capture::capture_body(types_of_shapes(arguments), function);
  return {std::move(body), std::move(closure)};
}

Tensors scan(const ir::Body& body, const Tensors& operands, size_t carries, bool is_reversed) {
  return capture::record_primitive(operands, [&](Geometries given) {
    return scan_primitive(body, std::move(given), carries, is_reversed);
  });
}

Tensors loop_while(const ir::Body& condition, const ir::Body& body, const Tensors& operands) {
  return capture::record_primitive(operands, [&](Geometries given) {
    return while_primitive(condition, body, std::move(given));
  });
}

Tensors branch(const ir::Body& if_true, const ir::Body& if_false, const Tensors& operands) {
  return capture::record_primitive(operands, [&](Geometries given) {
    return branch_primitive(if_true, if_false, std::move(given));
  });
}

Tensors raw_op(const std::string& name, const Tensors& operands, const Shapes& results,
               const std::string& attributes, const std::string& functions, bool has_side_effect) {
  return capture::record_primitive(operands, [&](Geometries given) {
    return ir::raw_primitive({name, attributes, functions, has_side_effect}, std::move(given),
                             types_of_shapes(results));
  });
}

}  // namespace

void bind_control_flow(py::module_& module) {
  py::class_<ir::Body>(module, "Body")
      .def_property_readonly("draws_random_numbers", [](const ir::Body& body) {
        return !body.computation->parameters.empty();
      });
  module.def("capture_body", capture_body, WithoutGil());
  module.def("scan", scan, WithoutGil());
  module.def("loop_while", loop_while, WithoutGil());
  module.def("branch", branch, WithoutGil());
  module.def("raw_op", raw_op, WithoutGil());
}

}  // namespace torch_pjrt::python
