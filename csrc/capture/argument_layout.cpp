#include "capture/argument_layout.h"

#include <c10/core/InferenceMode.h>

#include <map>

#include "dispatch/arguments.h"
#include "tensor/tensor.h"
#include "trace/capture.h"

namespace torch_pjrt::capture {
namespace {

// Each kind of argument starts with its own number in the signature. A window's is not negative.
enum ArgumentTag : int8_t { kHostNumber = -3, kFlagOrNone, kWholeNumber };

// The storages that the function writes and several arguments lie in, each with its window.
using SharedWindows = std::map<const c10::StorageImpl*, std::optional<size_t>>;

const c10::StorageImpl* storage_behind(const c10::IValue& value) {
  return value.toTensor().storage().unsafeGetStorageImpl();
}

SharedWindows find_shared_storages(const Values& arguments, const WrittenFlags& written) {
  std::map<const c10::StorageImpl*, int> users;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (written[i] && is_on_device(arguments[i])) users[storage_behind(arguments[i])];
  }
  SharedWindows shared;
  for (size_t i = 0; i < arguments.size() && !users.empty(); ++i) {
    const auto found =
        is_on_device(arguments[i]) ? users.find(storage_behind(arguments[i])) : users.end();
    if (found != users.end() && ++found->second > 1) shared[found->first];
  }
  return shared;
}

bool is_plain_argument(const at::Tensor& given) {
  if (given._is_zerotensor() || !given.has_storage() ||
      given.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks)) {
    return false;
  }
  return given.is_xla() ? given.device() == tensor::xla_device()
                        : given.is_cpu() && given.dim() == 0 && !given.is_complex();
}

void add_window(ArgumentLayout& layout, size_t position, const c10::IValue& value,
                SharedWindows& shared, bool is_whole) {
  const at::Tensor& given = value.toTensor();
  size_t window = layout.windows.size();
  if (const auto found = shared.find(storage_behind(value)); found != shared.end()) {
    window = found->second.value_or(window);
    found->second = window;
    is_whole = true;
  }
  if (window == layout.windows.size()) layout.windows.push_back({position, is_whole});
  layout.window_of_argument[position] = window;
  layout.signature.push_back(static_cast<int64_t>(window));
  tensor::append_geometry(layout.signature, given);
  layout.signature.push_back(is_whole ? given.storage_offset() : -1);
  if (is_whole) layout.signature.push_back(static_cast<int64_t>(given.storage().nbytes()));
}

}  // namespace

bool is_on_device(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().is_xla();
}

int64_t ArgumentLayout::origin_bytes(size_t window, const Values& arguments) const {
  if (windows[window].is_whole_storage) return 0;
  const at::Tensor& first = arguments[windows[window].argument].toTensor();
  return first.storage_offset() * static_cast<int64_t>(first.itemsize());
}

std::optional<ArgumentLayout> lay_out(const Values& arguments, const WrittenFlags& written,
                                      bool whole_storages) {
  SharedWindows shared = find_shared_storages(arguments, written);
  ArgumentLayout layout{
      .signature = {trace::capture_generation(), c10::InferenceMode::is_enabled(), current_device}};
  CacheKey& signature = layout.signature;
  layout.window_of_argument.resize(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isInt()) {
      signature.push_back(kWholeNumber);
    } else if (value.isBool() || value.isNone()) {
      signature.insert(signature.end(), {kFlagOrNone, value.isBool() ? value.toBool() : -1});
    } else if (!value.isTensor() || !is_plain_argument(value.toTensor())) {
      return std::nullopt;
    } else if (const at::Tensor& given = value.toTensor(); given.is_xla()) {
      add_window(layout, i, value, shared, whole_storages);
    } else {
      signature.insert(signature.end(), {kHostNumber, static_cast<int64_t>(given.scalar_type())});
      layout.scalars.push_back(dispatch::dynamic_scalar(given.item()));
    }
  }
  for (const c10::IValue& value : arguments) {
    if (!value.isInt()) continue;
    signature.push_back(value.toInt());
    ++layout.integer_count;
  }
  return layout;
}

}  // namespace torch_pjrt::capture
