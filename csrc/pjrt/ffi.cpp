// The plugin's wheel has no FFI headers, so the structs used here are declared from their ABI
// (XLA FFI 0.1, PJRT FFI extension 3). Each stops at the last field we need.
#include "pjrt/ffi.h"

#include "pjrt/api.h"

namespace torch_pjrt::pjrt {
namespace {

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

struct Api {
  size_t struct_size;
  Extension* extensions;
  Version version;
  const void* internal;
  void* (*create_error)(CreateErrorArgs*);
};

struct ArrayBuffer {
  size_t struct_size;
  Extension* extensions;
  int dtype;
  void* data;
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
  FfiHandler handler;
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

}  // namespace

struct FfiFrame {
  size_t struct_size;
  Extension* extensions;
  const Api* api;
  void* context;
  int stage;
  BufferList operands;
  BufferList results;
  AttributeList attributes;
};

size_t HostCall::operand_count() const { return frame_->operands.size; }

void* HostCall::operand(size_t index) const { return frame_->operands.buffers[index]->data; }

void* HostCall::result(size_t index) const { return frame_->results.buffers[index]->data; }

std::span<const int64_t> HostCall::config() const {
  if (frame_->attributes.size == 0) return {};
  return {frame_->attributes.values[0]->data, frame_->attributes.values[0]->size};
}

void* run_host_function(FfiFrame* frame, HostFunction function) noexcept {
  if (frame->extensions != nullptr && frame->extensions->type == MetadataExtension::kType) {
    Metadata* metadata = reinterpret_cast<MetadataExtension*>(frame->extensions)->metadata;
    metadata->version = {.struct_size = sizeof(Version), .major = 0, .minor = 1};
    metadata->traits = 0;
    return nullptr;
  }
  try {
    function(HostCall(*frame));
    return nullptr;
  } catch (const std::exception& error) {
    CreateErrorArgs args{.struct_size = sizeof(CreateErrorArgs),
                         .message = error.what(),
                         .code = PJRT_Error_Code_ABORTED};
    return frame->api->create_error(&args);
  }
}

void register_handler(const Client& client, std::string_view name, FfiHandler handler) {
  const PJRT_Extension_Base* extension = client.api()->extension_start;
  while (extension != nullptr && extension->type != PJRT_Extension_Type_FFI) {
    extension = extension->next;
  }
  if (!client.is_host() || extension == nullptr ||
      extension->struct_size < sizeof(PluginExtension)) {
    throw Error(cat(name, " needs a CPU plugin with XLA's FFI, but the platform is '",
                    client.platform(), extension == nullptr ? "', without the FFI" : "'"));
  }
  constexpr std::string_view kPlatform = "Host";
  RegisterArgs args{.struct_size = sizeof(RegisterArgs),
                    .name = name.data(),
                    .name_size = name.size(),
                    .handler = handler,
                    .platform = kPlatform.data(),
                    .platform_size = kPlatform.size()};
  check(client.api(), reinterpret_cast<const PluginExtension*>(extension)->register_handler(&args),
        "PJRT_FFI_Register_Handler");
}

}  // namespace torch_pjrt::pjrt
