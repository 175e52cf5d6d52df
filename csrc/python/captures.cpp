// The part of torch_pjrt._C through which Python functions are captured.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "capture/compiled_graph.h"
#include "dispatch/decomposition.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pjrt::python {
namespace {

using capture::Values;

py::dict by_name(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  py::dict values;
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    const bool is_dtype = stack[i].isInt() && argument.real_type()->str().starts_with("ScalarType");
    values[py::str(argument.name())] =
        is_dtype ? py::cast(stack[i].toScalarType()) : torch::jit::toPyObject(stack[i]);
  }
  return values;
}

void set_decompositions(const py::function& exists, const py::function& run) {
  dispatch::set_decompositions(
      [exists = exists.inc_ref()](const c10::OperatorHandle& op) {
        const py::gil_scoped_acquire gil;
        return exists(op.operator_name().name, op.operator_name().overload_name).cast<bool>();
      },
      [run = run.inc_ref()](const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
        const py::gil_scoped_acquire gil;
        return run(op.operator_name().name, op.operator_name().overload_name, by_name(op, stack))
            .cast<dispatch::Decompose::result_type>();
      });
}

// Nothing if one of them is not a tensor, an integer, a bool or None.
std::optional<Values> values_of(const py::handle& sequence) {
  if (!PyList_Check(sequence.ptr()) && !PyTuple_Check(sequence.ptr())) return std::nullopt;
  Values values;
  for (const py::handle item : sequence) {
    if (THPVariable_Check(item.ptr())) {
      values.emplace_back(THPVariable_Unpack(item.ptr()));
    } else if (PyBool_Check(item.ptr())) {
      values.emplace_back(item.ptr() == Py_True);
    } else if (PyLong_CheckExact(item.ptr())) {
      values.emplace_back(item.cast<int64_t>());
    } else if (item.is_none()) {
      values.emplace_back();
    } else {
      return std::nullopt;
    }
  }
  return values;
}

py::list list_of(const Values& values) {
  py::list list;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) list.append(value.toTensor());
    if (value.isBool()) list.append(value.toBool());
    if (value.isInt()) list.append(value.toInt());
    if (value.isNone()) list.append(py::none());
  }
  return list;
}

py::object call_graph(capture::CompiledGraph& graph, const py::list& arguments,
                      const py::function& trace) {
  std::optional<Values> values = values_of(arguments);
  if (values) {
    const py::gil_scoped_release release;
    values = graph.call(*values, [&](const Values& stand_ins) {
      const py::gil_scoped_acquire gil;
      return values_of(trace(list_of(stand_ins)));
    });
  }
  return values ? py::object(list_of(*values)) : py::none();
}

}  // namespace

void bind_captures(py::module_& module) {
  module.def("set_decompositions", set_decompositions);
  py::class_<capture::CompiledGraph>(module, "CompiledGraph")
      .def(py::init<size_t, bool, bool>())
      .def("__call__", call_graph);
}

}  // namespace torch_pjrt::python
