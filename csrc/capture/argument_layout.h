// How the arguments of a compiled graph become the operands of one node.
//
// An operand is a window: a stretch of an argument's storage. A tensor normally has a window of its
// own, at an offset that may change from call to call. Tensors that share a storage which the
// function writes share a window over all of it, and their offsets are part of the signature.
#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <optional>

#include "base/cache_key.h"
#include "ir/scalar.h"

namespace torch_pjrt::capture {

using Values = std::vector<c10::IValue>;
// For each argument, whether the function has been seen to write it. Only their aliases matter.
using WrittenFlags = std::vector<std::atomic<bool>>;

bool is_on_device(const c10::IValue& value);

struct ArgumentLayout {
  struct Window {
    size_t argument;  // The first that lies in it.
    bool is_whole_storage;
  };

  // Where a window starts in its storage.
  int64_t origin_bytes(size_t window, const Values& arguments) const;

  // It ends in the values of the integer arguments.
  CacheKey signature;
  size_t integer_count = 0;
  std::vector<Window> windows;
  std::vector<size_t> window_of_argument;
  // The values of the 0-d CPU tensors.
  std::vector<ir::Scalar> scalars;
};

// Gives nothing if a node cannot take one of the arguments. With `whole_storages`, every window
// spans its storage.
std::optional<ArgumentLayout> lay_out(const Values& arguments, const WrittenFlags& written,
                                      bool whole_storages);

}  // namespace torch_pjrt::capture
