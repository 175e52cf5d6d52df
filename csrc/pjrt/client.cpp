#include "pjrt/client.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/process.h"
#include "pjrt/api.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::pjrt {
namespace {

const PJRT_Api* api_of(void* library, const std::string& path) {
  if (library == nullptr) throw Error(cat("cannot load the PJRT plugin ", path, ": ", dlerror()));
  auto* get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  const PJRT_Api* api = get_api == nullptr ? nullptr : get_api();
  if (api == nullptr) throw Error(cat(path, " is not a PJRT plugin: it offers no GetPjrtApi"));
  if (api->pjrt_api_version.major_version != PJRT_API_MAJOR) {
    throw Error(cat("the PJRT plugin ", path, " has API version ",
                    api->pjrt_api_version.major_version, ".x, expected ", PJRT_API_MAJOR, ".x"));
  }
  return api;
}

// The result points into its arguments.
PJRT_NamedValue named_value(const std::string& name, const Option& option) {
  PJRT_NamedValue out{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                      .name = name.data(),
                      .name_size = name.size(),
                      .value_size = 1};
  if (const auto* text = std::get_if<std::string>(&option)) {
    out.type = PJRT_NamedValue_kString;
    out.string_value = text->data();
    out.value_size = text->size();
  } else if (const auto* flag = std::get_if<bool>(&option)) {
    out.type = PJRT_NamedValue_kBool;
    out.bool_value = *flag;
  } else if (const auto* integer = std::get_if<int64_t>(&option)) {
    out.type = PJRT_NamedValue_kInt64;
    out.int64_value = *integer;
  } else {
    out.type = PJRT_NamedValue_kFloat;
    out.float_value = static_cast<float>(std::get<double>(option));
  }
  return out;
}

std::variant<Option, Dims> value_of(const PJRT_NamedValue& value) {
  switch (value.type) {
    case PJRT_NamedValue_kString:
      return std::string(value.string_value, value.value_size);
    case PJRT_NamedValue_kInt64:
      return value.int64_value;
    case PJRT_NamedValue_kInt64List:
      return Dims(value.int64_array_value, value.int64_array_value + value.value_size);
    case PJRT_NamedValue_kFloat:
      return double{value.float_value};
    default:
      return value.bool_value;
  }
}

PJRT_Buffer_Type buffer_type(DType dtype) {
  static constexpr std::array kTypes = {
      PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,  PJRT_Buffer_Type_S16,  PJRT_Buffer_Type_S32,
      PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,  PJRT_Buffer_Type_U32,
      PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,
      PJRT_Buffer_Type_F64,  PJRT_Buffer_Type_C64, PJRT_Buffer_Type_C128};
  return kTypes.at(static_cast<size_t>(dtype));
}

// Waits for `event`, frees it, and throws its error.
void await(const PJRT_Api* api, PJRT_Event* event) {
  if (event == nullptr) return;
  try {
    PJRT_CALL(api, PJRT_Event_Await, .event = event);
  } catch (const std::runtime_error&) {
    PJRT_CALL(api, PJRT_Event_Destroy, .event = event);
    throw;
  }
  PJRT_CALL(api, PJRT_Event_Destroy, .event = event);
}

// Leaks the object where the plugin cannot free it, since a destructor has nobody to tell.
template <typename Destroy>
void release(Destroy destroy) noexcept {
  try {
    if (!is_forked_child()) destroy();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

constexpr int64_t kLargestDropped = int64_t{32} << 10;

class Dropped {
 public:
  using Buffers = std::vector<std::pair<const PJRT_Api*, PJRT_Buffer*>>;

  bool add(const PJRT_Api* api, PJRT_Buffer* buffer) {
    std::scoped_lock lock(mutex_);
    if (buffers_.size() == kCapacity) return false;
    buffers_.emplace_back(api, buffer);
    return true;
  }

  Buffers take() {
    std::scoped_lock lock(mutex_);
    return std::exchange(buffers_, {});
  }

 private:
  static constexpr size_t kCapacity = 2048;
  std::mutex mutex_;
  Buffers buffers_;
};

// The executable apart from its device, which some calls want.
auto unloaded(const PJRT_Api* api, const Executable& executable) {
  const auto destroy = [api](PJRT_Executable* compiled) {
    release([&] { PJRT_CALL(api, PJRT_Executable_Destroy, .executable = compiled); });
  };
  return std::unique_ptr<PJRT_Executable, decltype(destroy)>(
      PJRT_CALL(api, PJRT_LoadedExecutable_GetExecutable, .loaded_executable = executable.get())
          .executable,
      destroy);
}

}  // namespace

void check(const PJRT_Api* api, PJRT_Error* error, const char* call) {
  if (error == nullptr) return;
  PJRT_Error_Message_Args message{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE,
                                  .error = error};
  api->PJRT_Error_Message(&message);
  const std::string text(message.message, message.message_size);
  PJRT_Error_GetCode_Args kind{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  api->PJRT_Error_GetCode(&kind);
  PJRT_Error_Destroy_Args destroy{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE,
                                  .error = error};
  api->PJRT_Error_Destroy(&destroy);
  if (kind.code == PJRT_Error_Code_RESOURCE_EXHAUSTED) {
    throw OutOfMemory(cat("xla out of memory: ", text));
  }
  throw Error(cat(text, " (from ", call, ")"));
}

void count_as_used(Buffer& buffer, int64_t bytes) {
  buffer.get_deleter().counted_bytes = bytes;
  memory().add(bytes);
}

void Release::operator()(PJRT_Buffer* buffer) const noexcept {
  memory().add(-counted_bytes);
  release([&] {
    if (counted_bytes > 0 && counted_bytes <= kLargestDropped &&
        immortal<Dropped>().add(api, buffer))
      return;
    PJRT_CALL(api, PJRT_Buffer_Destroy, .buffer = buffer);
  });
}

void free_dropped_buffers() {
  for (const auto& [api, buffer] : immortal<Dropped>().take()) Release{api}(buffer);
}

void Release::operator()(PJRT_LoadedExecutable* executable) const noexcept {
  release([&] { PJRT_CALL(api, PJRT_LoadedExecutable_Destroy, .executable = executable); });
}

Client::Client(const std::string& library_path, const Options& create_options)
    : library_path_(library_path) {
  void* library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  api_ = api_of(library, library_path);
  watch_for_forks();
  PJRT_CALL(api_, PJRT_Plugin_Initialize, .extension_start = nullptr);
  std::vector<PJRT_NamedValue> options;
  for (const auto& [name, option] : create_options) options.push_back(named_value(name, option));
  client_ = PJRT_CALL(api_, PJRT_Client_Create, .create_options = options.data(),
                      .num_options = options.size())
                .client;
  const auto devices = PJRT_CALL(api_, PJRT_Client_AddressableDevices, .client = client_);
  if (devices.num_addressable_devices == 0) {
    throw Error(cat("the PJRT plugin ", library_path, " found no device"));
  }
  device_ = devices.addressable_devices[0];
  const auto name = PJRT_CALL(api_, PJRT_Client_PlatformName, .client = client_);
  platform_.assign(name.platform_name, name.platform_name_size);
  if (is_host()) pool_large_allocations(library);
}

Description Client::describe() const {
  PJRT_DeviceDescription* device =
      PJRT_CALL(api_, PJRT_Device_GetDescription, .device = device_).device_description;
  const auto kind = PJRT_CALL(api_, PJRT_DeviceDescription_Kind, .device_description = device);
  const PJRT_Api_Version& version = api_->pjrt_api_version;
  Description description{.library_path = library_path_,
                          .api_version = cat(version.major_version, '.', version.minor_version),
                          .platform = platform_,
                          .kind = {kind.device_kind, kind.device_kind_size}};
  const auto all = PJRT_CALL(api_, PJRT_DeviceDescription_Attributes, .device_description = device);
  for (const PJRT_NamedValue& attribute : std::span(all.attributes, all.num_attributes)) {
    description.attributes[{attribute.name, attribute.name_size}] = value_of(attribute);
  }
  return description;
}

Buffer Client::upload(const void* data, const Type& type) const {
  memory().require(type.bytes());
  const auto sent = PJRT_CALL(
      api_, PJRT_Client_BufferFromHostBuffer, .client = client_, .data = data,
      .type = buffer_type(type.dtype), .dims = type.dims.data(), .num_dims = type.dims.size(),
      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
      .device = device_);
  Buffer buffer(sent.buffer, Release{api_});
  count_as_used(buffer, type.bytes());
  await(api_, sent.done_with_host_buffer);
  return buffer;
}

void Client::download(const Buffer& buffer, const Type& type, int64_t offset,
                      std::span<std::byte> out) const {
  if (is_host()) {
    await(api_, PJRT_CALL(api_, PJRT_Buffer_ReadyEvent, .buffer = buffer.get()).event);
    const auto memory =
        PJRT_CALL(api_, PJRT_Buffer_OpaqueDeviceMemoryDataPointer, .buffer = buffer.get());
    std::memcpy(out.data(), static_cast<std::byte*>(memory.device_memory_ptr) + offset, out.size());
    return;
  }
  Dims minor_to_major = range(0, type.rank());
  std::ranges::reverse(minor_to_major);
  PJRT_Buffer_MemoryLayout row_major{
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = minor_to_major.size()},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  std::vector<std::byte> whole(std::ssize(out) == type.bytes() ? 0 : type.bytes());
  const std::span<std::byte> target = whole.empty() ? out : whole;
  await(api_, PJRT_CALL(api_, PJRT_Buffer_ToHostBuffer, .src = buffer.get(),
                        .host_layout = &row_major, .dst = target.data(), .dst_size = target.size())
                  .event);
  if (!whole.empty()) std::memcpy(out.data(), whole.data() + offset, out.size());
}

uintptr_t Client::address(const Buffer& buffer) const {
  return PJRT_CALL(api_, PJRT_Buffer_UnsafePointer, .buffer = buffer.get()).buffer_pointer;
}

Executable Client::compile(const std::string& stablehlo, const Options& overrides) const {
  constexpr std::string_view kFormat = "mlir";
  const PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE,
                             .code = const_cast<char*>(stablehlo.data()),
                             .code_size = stablehlo.size(),
                             .format = kFormat.data(),
                             .format_size = kFormat.size()};
  const std::string options = encode_compile_options(overrides);
  const auto compiled =
      PJRT_CALL(api_, PJRT_Client_Compile, .client = client_, .program = &program,
                .compile_options = options.data(), .compile_options_size = options.size());
  return {compiled.executable, Release{api_}};
}

std::string Client::serialize(const Executable& executable) const {
  const auto saved =
      PJRT_CALL(api_, PJRT_Executable_Serialize, .executable = unloaded(api_, executable).get());
  const std::unique_ptr<PJRT_SerializedExecutable, void (*)(PJRT_SerializedExecutable*)> owner(
      saved.serialized_executable, saved.serialized_executable_deleter);
  return {saved.serialized_bytes, saved.serialized_bytes_size};
}

Executable Client::deserialize(const std::string& bytes) const {
  const auto loaded =
      PJRT_CALL(api_, PJRT_Executable_DeserializeAndLoad, .client = client_,
                .serialized_executable = bytes.data(), .serialized_executable_size = bytes.size());
  return {loaded.loaded_executable, Release{api_}};
}

int64_t Client::scratch_bytes(const Executable& executable) const {
  try {
    return PJRT_CALL(api_, PJRT_Executable_GetCompiledMemoryStats,
                     .executable = unloaded(api_, executable).get())
        .temp_size_in_bytes;
  } catch (const Error&) {  // The entry point is optional.
    return 0;
  }
}

std::vector<Buffer> Client::execute(const Executable& executable,
                                    std::span<PJRT_Buffer* const> inputs,
                                    size_t output_count) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  PJRT_Buffer* const* input_list = inputs.data();
  std::vector<PJRT_Buffer*> raw_outputs(output_count);
  PJRT_Buffer** output_list = raw_outputs.data();
  PJRT_Event* finished = nullptr;
  PJRT_CALL(api_, PJRT_LoadedExecutable_Execute, .executable = executable.get(),
            .options = &options, .argument_lists = &input_list, .num_devices = 1,
            .num_args = inputs.size(), .output_lists = &output_list,
            .device_complete_events = &finished);
  std::vector<Buffer> outputs;
  outputs.reserve(output_count);
  for (PJRT_Buffer* output : raw_outputs) outputs.emplace_back(output, Release{api_});
  await(api_, finished);
  return outputs;
}

}  // namespace torch_pjrt::pjrt
