#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <vector>

#include "runtime/observer.h"

namespace torch_pjrt::python {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

void bind_analysis(pybind11::module_& module);
void bind_captures(pybind11::module_& module);
void bind_control_flow(pybind11::module_& module);
void bind_spmd(pybind11::module_& module);
void bind_distributed(pybind11::module_& module);
void bind_memory(pybind11::module_& module);
void bind_metrics(pybind11::module_& module);
void bind_devices(pybind11::module_& module);
void bind_export(pybind11::module_& module);
void bind_debugging(pybind11::module_& module);
void bind_sharding(pybind11::module_& module);
// From a torch_pjrt.debugging.Debugging.
runtime::ObserverFactory observer_factory(const pybind11::handle& settings);

// Code whose file name starts with one of these is not the user's. Needs the GIL.
void set_library_prefixes(std::vector<std::string> prefixes);
// These three take the GIL.
void check_interrupt();
const Site* find_user_line();
void warn_at_user_line(const std::string& message);

// Makes every torch.profiler trace include the timeline.
void register_with_profiler();

}  // namespace torch_pjrt::python
