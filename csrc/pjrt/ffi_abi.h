// The plugin's wheel has no FFI headers, so the structs used here are declared from their ABI
// (XLA FFI 0.1, PJRT FFI extension 3). Each stops at the last field we need. A test holds
// them against jaxlib's header. Private to this folder.
#pragma once

#include <array>
#include <cstdint>

#include "pjrt/api.h"

namespace torch_pjrt::pjrt {

struct FfiFrame;
namespace abi {

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  size_t struct_size;
  Extension* extensions;
  int major;
  int minor;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  static constexpr int kType = 1;
  Extension base;
  Metadata* metadata;
};

struct CreateErrorArgs {
  size_t struct_size;
  Extension* extensions;
  const char* message;
  int code;
};

struct ScheduleArgs {
  size_t struct_size;
  Extension* extensions;
  void* context;
  void (*task)(void*);
  void* data;
};

struct ThreadCountArgs {
  size_t struct_size;
  Extension* extensions;
  void* context;
  int64_t* count;
};

struct StreamArgs {
  size_t struct_size;
  Extension* extensions;
  void* context;
  void* stream;
};

struct DestroyErrorArgs {
  size_t struct_size;
  Extension* extensions;
  void* error;
};

struct Api {
  size_t struct_size;
  Extension* extensions;
  Version version;
  const void* internal;
  void* (*create_error)(CreateErrorArgs*);
  void* error_message;
  void (*destroy_error)(DestroyErrorArgs*);
  void* register_handler;
  void* (*stream)(StreamArgs*);
  std::array<void*, 6> unused;
  void* (*schedule)(ScheduleArgs*);
  void* (*thread_count)(ThreadCountArgs*);

  template <typename Args>
  bool succeeds(void* (*function)(Args*), Args args) const {
    DestroyErrorArgs failure{.struct_size = sizeof(failure), .error = function(&args)};
    if (failure.error != nullptr) destroy_error(&failure);
    return failure.error == nullptr;
  }
};

struct ArrayBuffer {
  size_t struct_size;
  Extension* extensions;
  int dtype;
  void* data;
  size_t rank;
  const int64_t* dims;
};

struct BufferList {
  size_t struct_size;
  Extension* extensions;
  int64_t size;
  int* kinds;
  ArrayBuffer** buffers;
};

struct ArrayAttribute {
  int dtype;
  size_t size;
  const int64_t* data;
};

struct AttributeList {
  size_t struct_size;
  Extension* extensions;
  int64_t size;
  int* kinds;
  void** names;
  ArrayAttribute** values;
};

struct RegisterArgs {
  size_t struct_size;
  const char* name;
  size_t name_size;
  void* (*handler)(FfiFrame*);
  const char* platform;
  size_t platform_size;
  uint32_t traits;
};

struct PluginExtension {
  PJRT_Extension_Base base;
  void* register_type;
  void* add_user_data;
  PJRT_Error* (*register_handler)(RegisterArgs*);
};

}  // namespace abi

struct FfiFrame {
  size_t struct_size;
  abi::Extension* extensions;
  const abi::Api* api;
  void* context;
  int stage;
  abi::BufferList operands;
  abi::BufferList results;
  abi::AttributeList attributes;
};

}  // namespace torch_pjrt::pjrt
