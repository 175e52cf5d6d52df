// The one door to a plugin's C API. Private to this folder.
#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/process.h"
#include "base/text.h"
#include "pjrt/error.h"
#include "pjrt/options.h"

namespace torch_pjrt::pjrt {

// Frees `error`, if there is one, and throws it as an Error that names the call.
void check(const PJRT_Api* api, PJRT_Error* error, const char* call);

// Takes what dlopen gave, and checks its version and entry points.
const PJRT_Api* api_of(void* library, const std::string& path);
// The results point into the arguments.
std::vector<PJRT_NamedValue> named_values(const ClientOptions& options);
PJRT_Program program_of(const std::string& stablehlo);

// An older plugin's table ends before the entries that came later.
template <typename Entry>
bool provides(const PJRT_Api* api, Entry PJRT_Api::* entry, size_t offset) {
  return offset + sizeof(Entry) <= api->struct_size && api->*entry != nullptr;
}

template <typename Entry, typename Args>
Args call(const PJRT_Api* api, Entry PJRT_Api::* entry, size_t offset, const char* name,
          Args args) {
  if (!provides(api, entry, offset))
    throw Error(str_cat("the PJRT plugin does not provide ", name));
  check(api, (api->*entry)(&args), name);
  return args;
}

// Calls an entry point with designated initializers, and returns its argument struct.
#define PJRT_CALL(api, name, ...)                                                 \
  ::torch_pjrt::pjrt::call(api, &PJRT_Api::name, offsetof(PJRT_Api, name), #name, \
                           name##_Args{.struct_size = name##_Args_STRUCT_SIZE, __VA_ARGS__})

// Leaks the object where the plugin cannot free it, since a destructor has nobody to tell.
template <typename Destroy>
void release(Destroy destroy) noexcept {
  try {
    if (!is_forked_child()) destroy();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

inline auto owned(const PJRT_Api* api, PJRT_Executable* executable) {
  const auto destroy = [api](PJRT_Executable* compiled) {
    release([&] { PJRT_CALL(api, PJRT_Executable_Destroy, .executable = compiled); });
  };
  return std::unique_ptr<PJRT_Executable, decltype(destroy)>(executable, destroy);
}

}  // namespace torch_pjrt::pjrt
