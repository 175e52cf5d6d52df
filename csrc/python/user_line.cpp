// Reads Python's stack without running any Python, which Dynamo and profilers would see.
#include <algorithm>
#include <optional>
#include <utility>

#include "base/process.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace torch_pjrt::python {
namespace {

const NoDestructor<std::vector<std::string>> kLibraryPrefixes;

std::string_view view_of(PyObject* text) {
  const char* characters = PyUnicode_AsUTF8(text);
  if (characters == nullptr) PyErr_Clear();
  return characters != nullptr ? characters : "?";
}

bool is_installed(std::string_view file) {
  return file.find("site-packages/") != file.npos || file.find("dist-packages/") != file.npos;
}

bool is_library(std::string_view file) {
  // Packages may be installed inside the standard library's folder.
  return std::ranges::any_of(*kLibraryPrefixes, [&](const std::string& prefix) {
    return file.starts_with(prefix) && !is_installed(file.substr(prefix.size()));
  });
}

template <typename Object>
py::object owning(Object* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

struct Frame {
  PyFrameObject* get() const { return reinterpret_cast<PyFrameObject*>(object.ptr()); }
  Frame caller() const { return {owning(PyFrame_GetBack(get()))}; }
  // The frame keeps its code alive.
  const PyCodeObject& code() const {
    return *reinterpret_cast<PyCodeObject*>(owning(PyFrame_GetCode(get())).ptr());
  }

  py::object object;
};

const Site* first_user_line(Frame frame) {
  std::optional<Site> in_package;
  const Site* own = nullptr;
  for (; frame.object && own == nullptr; frame = frame.caller()) {
    const std::string_view file = view_of(frame.code().co_filename);
    if (is_library(file) || (in_package && is_installed(file))) continue;
    Site site{std::string(file), PyFrame_GetLineNumber(frame.get()),
              std::string(view_of(frame.code().co_name))};
    if (is_installed(file)) {
      in_package = std::move(site);
    } else {
      own = intern_site(std::move(site));
    }
  }
  if (!in_package) return own;
  in_package->caller = own;
  return intern_site(std::move(*in_package));
}

}  // namespace

void set_library_prefixes(std::vector<std::string> prefixes) {
  *kLibraryPrefixes = std::move(prefixes);
}

const Site* find_user_line() {
  const py::gil_scoped_acquire gil;
  if (const Site* site = first_user_line({owning(PyThreadState_GetFrame(PyThreadState_Get()))})) {
    return site;
  }
  // Autograd's thread has no Python stack. The thread that waits for it has the line.
  const py::dict threads = py::handle(PySys_GetObject("_current_frames"))();
  for (const auto& [thread, top] : threads) {
    Frame frame{py::reinterpret_borrow<py::object>(top)};
    if (view_of(frame.code().co_name) == "_engine_run_backward") {
      return first_user_line(std::move(frame));
    }
  }
  return nullptr;
}

void warn_at_user_line(const std::string& message) {
  const py::gil_scoped_acquire gil;
  const Site* site = find_user_line();
  const int status = site == nullptr
                         ? PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1)
                         : PyErr_WarnExplicit(PyExc_UserWarning, message.c_str(),
                                              site->file.c_str(), site->line, nullptr, nullptr);
  if (status != 0) throw py::error_already_set();
}

}  // namespace torch_pjrt::python
