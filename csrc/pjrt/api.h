// The one door to a plugin's C API. Private to this folder.
#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <string>

#include "base/text.h"
#include "pjrt/error.h"

namespace torch_pjrt::pjrt {

// Frees `error`, if there is one, and throws it as an Error that names the call.
void check(const PJRT_Api* api, PJRT_Error* error, const char* call);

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

}  // namespace torch_pjrt::pjrt
