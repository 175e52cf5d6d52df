#include "capture/bodies.h"

#include <ATen/ATen.h>

#include "dispatch/lowered_op.h"
#include "runtime/runtime.h"
#include "tensor/tensor.h"
#include "trace/capture.h"

namespace torch_pjrt::capture {
namespace {

void check_repeatable(const ir::Computation& body) {
  using Marking = ir::Primitive::Marking;
  for (const ir::Node& node : body.graph.nodes) {
    const Marking marking = node.primitive->marking;
    if (node.primitive->has_effect() || marking == Marking::kToShard ||
        marking == Marking::kFromShard)
      throw trace::NotCapturable("a loop's body cannot call " + node.primitive->name);
  }
}

}  // namespace

CapturedBody capture_body(const std::vector<Type>& arguments,
                          const std::function<Tensors(const Tensors&)>& function) {
  trace::Tape& outside = runtime::Runtime::get().tape();
  std::vector<trace::Held> closure;
  CapturedBody made{{.arguments = arguments.size()}};
  {
    trace::Capture capture;
    Tensors stand_ins;
    Tensors aliases;  // The function may change the shapes of those that it is given.
    for (const Type& type : arguments) {
      stand_ins.push_back(tensor::new_tensor(ir::Geometry::contiguous(type)));
      aliases.push_back(stand_ins.back().alias());
      capture.add_operand(tensor::storage_of(stand_ins.back()), type);
    }
    capture.allow_closure(outside, closure);
    Tensors copies;
    std::vector<trace::Capture::Result> results;
    for (const at::Tensor& result : function(aliases)) {
      if (!result.is_xla() || result.numel() == 0)
        throw trace::NotCapturable("a loop's body must give xla tensors that have elements");
      const Type type = tensor::geometry_of(result).type();
      copies.push_back(tensor::new_tensor(ir::Geometry::contiguous(type)).copy_(result.detach()));
      results.push_back({&tensor::storage_of(copies.back()), type});
    }
    for (const at::Tensor& stand_in : stand_ins) {
      if (capture.is_changed(tensor::storage_of(stand_in)))
        throw trace::NotCapturable("a loop's body cannot write to its arguments");
    }
    trace::Capture::Captured captured = capture.finish(results);
    check_repeatable(*captured.body);
    made.body.computation = captured.body;
    for (trace::ValuePtr& constant : captured.constants) closure.emplace_back(std::move(constant));
  }
  for (const trace::Held& value : closure) {
    const auto array = ir::Geometry::contiguous(
        made.body.computation->inputs[arguments.size() + made.closure.size()].type);
    made.closure.push_back(tensor::new_tensor(array));
    outside.write({&tensor::storage_of(made.closure.back()), 0}, array, value.get());
  }
  return made;
}

Tensors record_primitive(const Tensors& operands,
                         const std::function<ir::PrimitivePtr(std::vector<ir::Geometry>)>& make) {
  Tensors resolved;
  std::vector<ir::Geometry> geometries;
  std::vector<trace::Place> read;
  for (const at::Tensor& operand : operands) {
    TORCH_CHECK_VALUE(operand.device() == tensor::xla_device() && operand.numel() != 0,
                      "expected tensors on ", tensor::xla_device(),
                      " that have elements, got one of sizes ", operand.sizes(), " on ",
                      operand.device());
    resolved.push_back(operand.resolve_conj().resolve_neg());
    geometries.push_back(tensor::geometry_of(resolved.back()));
    read.push_back(tensor::place_of(resolved.back(), geometries.back()));
  }
  const ir::PrimitivePtr primitive = make(std::move(geometries));
  Tensors results;
  std::vector<trace::Place> written;
  for (const ir::Geometry& result : primitive->results) {
    TORCH_CHECK_VALUE(result.extent != 0, primitive->name, ": expected results that have elements");
    results.push_back(tensor::new_tensor(result));
    written.push_back(tensor::place_of(results.back(), result));
  }
  dispatch::record_node(primitive, read, {}, written);
  return results;
}

}  // namespace torch_pjrt::capture
