// The part of torch_pjrt._C that looks at the device, rather than using it.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "base/text.h"
#include "base/timeline.h"
#include "debug/graph_text.h"
#include "debug/reporter.h"
#include "dispatch/call_plan.h"
#include "hlo/chlo.h"
#include "python/bindings.h"
#include "runtime/cost.h"
#include "runtime/runtime.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"

namespace py = pybind11;

namespace torch_pjrt::python {
namespace {

using runtime::Runtime;

struct FindingListener {
  std::vector<std::tuple<std::string, std::string, std::string, int>> finish() {
    tracking.reset();
    std::vector<std::tuple<std::string, std::string, std::string, int>> all;
    for (const auto& [kind, message, site] : listener.finish()) {
      all.emplace_back(kind, message, site != nullptr ? site->file : "",
                       site != nullptr ? site->line : 0);
    }
    return all;
  }

  // The nanoseconds of each phase, by line.
  std::map<std::tuple<int, std::string, int>, int64_t> finish_costs() {
    std::map<std::tuple<int, std::string, int>, int64_t> totals;
    for (const auto& [phase, site, nanoseconds] : costs.finish())
      totals[{phase, site != nullptr ? site->file : "", site != nullptr ? site->line : 0}] +=
          nanoseconds;
    return totals;
  }

  Listener<runtime::Cost> costs;
  std::optional<SiteTracking> tracking{std::in_place};
  Listener<debug::Finding> listener;
};

py::list finish_spans(Listener<Span>& listener) {
  py::list all;
  for (const Span& span : listener.finish()) {
    all.append(py::make_tuple(span.name, span.row, span.row_title, span.start, span.duration));
  }
  return all;
}

std::string pending_graph(const std::optional<std::vector<at::Tensor>>& tensors,
                          const std::string& format, bool source_lines) {
  const DeviceScope scope = tensors && !tensors->empty() ? tensor::on_device_of(tensors->front())
                                                         : DeviceScope(current_device);
  Runtime& runtime = Runtime::get();
  std::optional<std::vector<trace::Storage*>> storages;
  if (tensors) {
    storages.emplace();
    for (const at::Tensor& tensor : *tensors) {
      storages->push_back(&tensor::storage_of(tensor));
      TORCH_CHECK_VALUE(tensor.device() == tensor::xla_device(),
                        "expected tensors of one device, got ", tensor::xla_device(), " and ",
                        tensor.device());
    }
  }
  trace::Cut cut = runtime.tape().preview(storages);
  cut.keep_only_what_outputs_need();
  compile::CompileOptions options = runtime.compile_options();
  options.target.forbid_custom_calls();
  if (format == "stablehlo") options.target = hlo::portable_target();
  options.source_lines = options.source_lines && source_lines;
  return debug::graph_text(format, compile::ScalarPlan(cut.graph, nullptr).bind(cut.computation()),
                           runtime.client(), options);
}

const char* state_of(const at::Tensor& tensor) {
  const DeviceScope scope = tensor::on_device_of(tensor);
  const auto [value, pending, type] = Runtime::get().tape().contents_of(tensor::storage_of(tensor));
  if (!value) return "never written";
  if (!value->settled) return pending ? "pending" : "launched";
  return value->error ? "failed" : "computed";
}

py::dict device_description() {
  const pjrt::Description description = [] {
    const py::gil_scoped_release release;
    return Runtime::get().client().describe();
  }();
  using py::literals::operator""_a;
  return py::dict("library_path"_a = description.library_path,
                  "api_version"_a = description.api_version, "platform"_a = description.platform,
                  "platform_version"_a = description.platform_version, "kind"_a = description.kind,
                  "id"_a = Runtime::get().client().id(),
                  "compile_options"_a = Runtime::get().compile_options().overrides,
                  "attributes"_a = description.attributes);
}

}  // namespace

runtime::ObserverFactory observer_factory(const py::handle& settings) {
  set_library_prefixes(settings.attr("library_prefixes").cast<std::vector<std::string>>());
  const auto text = [&](const char* name) { return settings.attr(name).cast<std::string>(); };
  const debug::Settings common{.explain_level = settings.attr("explain_level").cast<int>(),
                               .explain_file = text("explain_file"),
                               .explain_prefix = text("explain_prefix"),
                               .graph_file = text("graph_file"),
                               .graph_format = text("graph_format"),
                               .notes_sites = settings.attr("notes_sites").cast<bool>(),
                               .remedy = text("remedy")};
  return [common](int device) {
    debug::Settings own = common;
    if (device != 0) own.explain_prefix = str_cat("xla:", device, ": ");
    return std::make_shared<debug::Reporter>(std::move(own));
  };
}

void bind_debugging(py::module_& module) {
  set_site_finder(find_user_line);
  register_with_profiler();
  py::class_<FindingListener>(module, "FindingListener")
      .def(py::init<>())
      .def("finish", &FindingListener::finish)
      .def("finish_costs", &FindingListener::finish_costs);
  py::class_<Listener<Span>>(module, "SpanListener").def(py::init<>()).def("finish", finish_spans);
  module.def("format_finding", debug::format_finding);
  module.def("add_scope", [](const std::string& name, int64_t start) {
    add_span(Row::kThisThread, name, start);
  });
  module.def("pending_graph", pending_graph, py::arg("tensors"), py::arg("format"),
             py::arg("source_lines") = true, WithoutGil());
  module.def("plant_fault", dispatch::plant_fault);
  module.def("state_of", state_of, WithoutGil());
  module.def("device_description", device_description);
}

}  // namespace torch_pjrt::python
