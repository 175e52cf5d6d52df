// torch_pjrt._C. Anything that can wait releases the GIL.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdlib>

#include "base/process.h"
#include "device/compiled_graph.h"
#include "device/decomposition.h"
#include "device/errors.h"
#include "device/generator.h"
#include "device/guard.h"
#include "device/tensor.h"
#include "distributed/backend.h"
#include "distributed/world_group.h"
#include "graph/metrics.h"
#include "graph/modes.h"
#include "graph/runtime.h"
#include "pjrt/host_memory.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pjrt {
namespace {

using python::WithoutGil;

using graph::Runtime;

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
  device::set_decompositions(
      [exists = exists.inc_ref()](const c10::OperatorHandle& op) {
        const py::gil_scoped_acquire gil;
        return exists(op.operator_name().name, op.operator_name().overload_name).cast<bool>();
      },
      [run = run.inc_ref()](const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
        const py::gil_scoped_acquire gil;
        return run(op.operator_name().name, op.operator_name().overload_name, by_name(op, stack))
            .cast<device::Decompose::result_type>();
      });
}

void wait(bool raise_errors) {
  for (Runtime* runtime : Runtime::of_this_rank()) {
    runtime->wait();
    if (raise_errors) runtime->raise_unreported();
    runtime->issue_warnings();
  }
}

void raise_errors_of_all_threads() {
  for (Runtime* runtime : Runtime::of_this_rank())
    runtime->raise_unreported(graph::ErrorLog::Whose::kAnybodys);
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
    runtime->cut(graph::Cause::here(graph::Cause::kAsked, cause));
  }
  for (Runtime* runtime : Runtime::of_this_rank()) {
    if (wait) runtime->wait();
    runtime->raise_unreported();
    runtime->issue_warnings();
  }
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
  module.def("set_decompositions", set_decompositions);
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
  module.def("count_sync", [] { ++graph::UserThread::current()->syncs; });
  module.def("sync_count", [] { return graph::UserThread::current()->syncs.load(); });
  module.def("sync", sync, WithoutGil());
  module.def("wait", wait, WithoutGil());
  module.def("seed_own_devices", device::seed_own_devices);
  module.def("continuing_seed", device::continuing_seed);
  module.def("default_generator", [] { return device::default_generator(); });
  module.def(
      "buffer_address",
      [](const at::Tensor& tensor) {
        const DeviceScope scope = device::on_device_of(tensor);
        return Runtime::get().address_of(device::storage_of(tensor));
      },
      WithoutGil());
}

void bind_programs(py::module_& module) {
  module.def("is_eager", [] { return graph::is_eager(); });
  module.def("set_eager", graph::set_eager);
  module.def("is_in_region", graph::is_in_region);
  module.def("begin_region", graph::begin_region);
  module.def(
      "end_region",
      [] {
        for (Runtime* runtime : Runtime::of_this_rank())
          graph::add_to_regions(*graph::UserThread::current(), runtime->tape().preview().graph);
        return graph::end_region();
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
    graph::UserThread& thread = *graph::UserThread::current();
    return std::pair(thread.transaction = ++count, thread.admitted_transaction.load());
  });
  module.def("is_lost", [](const at::Tensor& tensor) {
    const DeviceScope scope = device::on_device_of(tensor);
    return Runtime::get().tape().holds_lost_value(device::storage_of(tensor));
  });
  module.def("end_transaction", [] { graph::UserThread::current()->transaction = 0; });
  module.def(
      "fence",
      [](const std::vector<at::Tensor>& tensors) {
        for (const at::Tensor& tensor : tensors) {
          const DeviceScope scope = device::on_device_of(tensor);
          Runtime::get().tape().fence(device::storage_of(tensor));
        }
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

using Values = device::CompiledGraph::Values;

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

py::object call_graph(device::CompiledGraph& graph, const py::list& arguments,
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

void bind_compiler(py::module_& module) {
  py::class_<device::CompiledGraph>(module, "CompiledGraph")
      .def(py::init<size_t, bool, bool>())
      .def("__call__", call_graph);
}

void bind_distributed(py::module_& module) {
  using distributed::Backend;
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, const std::string& name,
                       int64_t rank, const Dims& members, std::chrono::milliseconds timeout,
                       const distributed::GlooFactory& make_gloo) {
        const py::gil_scoped_release release;
        return c10::make_intrusive<Backend>(
            transport::Membership{name, rank, members, transport::bounded(timeout)},
            distributed::meeting_at(store, make_gloo, python::check_interrupt));
      }))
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

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      device::with_torch_errors([&] { std::rethrow_exception(std::move(error)); });
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });
  python::bind_devices(module);
  python::bind_export(module);
  bind_runtime(module);
  bind_programs(module);
  bind_memory(module);
  python::bind_debugging(module);
  python::bind_sharding(module);
  bind_metrics(module);
  bind_compiler(module);
  bind_distributed(module);
}

}  // namespace torch_pjrt
