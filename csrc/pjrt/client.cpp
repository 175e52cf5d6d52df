#include "pjrt/client.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/process.h"
#include "pjrt/api.h"

namespace torch_pjrt::pjrt {
namespace {

NamedValue value_of(const PJRT_NamedValue& value) {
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

// In the order of DType.
constexpr std::array kBufferTypes = {
    PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,  PJRT_Buffer_Type_S16,  PJRT_Buffer_Type_S32,
    PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,  PJRT_Buffer_Type_U32,
    PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,
    PJRT_Buffer_Type_F64,  PJRT_Buffer_Type_C64, PJRT_Buffer_Type_C128};

PJRT_DeviceDescription* description_of(const PJRT_Api* api, PJRT_Device* device) {
  return PJRT_CALL(api, PJRT_Device_GetDescription, .device = device).device_description;
}

// Takes the event, which may be null.
void await_raw(const PJRT_Api* api, PJRT_Event* event) {
  if (event != nullptr) await(Event(event, Release{api}));
}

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

const NoDestructor<Dropped> kDropped;

// The executable apart from its device, which some calls want.
auto unloaded(const PJRT_Api* api, const Executable& executable) {
  return owned(api, PJRT_CALL(api, PJRT_LoadedExecutable_GetExecutable,
                              .loaded_executable = executable.get())
                        .executable);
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
    throw OutOfMemory(text);
  }
  throw Error(str_cat(text, " (from ", call, ")"));
}

void Release::operator()(PJRT_Buffer* buffer) const noexcept {
  release([&] {
    if (may_wait && kDropped->add(api, buffer)) return;
    PJRT_CALL(api, PJRT_Buffer_Destroy, .buffer = buffer);
  });
}

void free_dropped_buffers() {
  for (const auto& [api, buffer] : kDropped->take()) Release{api}(buffer);
}

void Release::operator()(PJRT_LoadedExecutable* executable) const noexcept {
  release([&] { PJRT_CALL(api, PJRT_LoadedExecutable_Destroy, .executable = executable); });
}

void Release::operator()(PJRT_Event* event) const noexcept {
  release([&] { PJRT_CALL(api, PJRT_Event_Destroy, .event = event); });
}

void await(const Event& event) {
  const PJRT_Api* api = event.get_deleter().api;
  PJRT_CALL(api, PJRT_Event_Await, .event = event.get());
}

Client::Client(const Plugin& plugin, PJRT_Device* device)
    : plugin_(plugin),
      api_(plugin.api()),
      client_(plugin.client()),
      device_(device),
      id_(PJRT_CALL(api_, PJRT_DeviceDescription_Id,
                    .device_description = description_of(api_, device))
              .id) {}

std::optional<int64_t> Client::memory_limit() const {
  try {
    const auto stats = PJRT_CALL(api_, PJRT_Device_MemoryStats, .device = device_);
    if (!stats.bytes_limit_is_set || stats.bytes_limit <= 0) return std::nullopt;
    return stats.bytes_limit;
  } catch (const Error&) {  // The entry point is optional.
    return std::nullopt;
  }
}

Description Client::describe() const {
  PJRT_DeviceDescription* device = description_of(api_, device_);
  const auto build = PJRT_CALL(api_, PJRT_Client_PlatformVersion, .client = client_);
  const auto kind = PJRT_CALL(api_, PJRT_DeviceDescription_Kind, .device_description = device);
  const PJRT_Api_Version& version = api_->pjrt_api_version;
  Description description{.library_path = plugin_.library_path(),
                          .api_version = str_cat(version.major_version, '.', version.minor_version),
                          .platform = platform(),
                          .platform_version = {build.platform_version, build.platform_version_size},
                          .kind = {kind.device_kind, kind.device_kind_size}};
  const auto all = PJRT_CALL(api_, PJRT_DeviceDescription_Attributes, .device_description = device);
  for (const PJRT_NamedValue& attribute : std::span(all.attributes, all.num_attributes)) {
    description.attributes[{attribute.name, attribute.name_size}] = value_of(attribute);
  }
  return description;
}

Buffer Client::from_host(const void* data, const Type& type, bool copies) const {
  const auto sent =
      PJRT_CALL(api_, PJRT_Client_BufferFromHostBuffer, .client = client_, .data = data,
                .type = kBufferTypes.at(static_cast<size_t>(type.dtype)), .dims = type.dims.data(),
                .num_dims = type.dims.size(),
                .host_buffer_semantics = copies ? PJRT_HostBufferSemantics_kImmutableOnlyDuringCall
                                                : PJRT_HostBufferSemantics_kImmutableZeroCopy,
                .device = device_);
  Buffer buffer = own(sent.buffer);
  if (copies) {
    await_raw(api_, sent.done_with_host_buffer);
  } else if (sent.done_with_host_buffer != nullptr) {
    PJRT_CALL(api_, PJRT_Event_Destroy, .event = sent.done_with_host_buffer);
  }
  return buffer;
}

Buffer Client::upload(const void* data, const Type& type) const {
  memory_.require(type.bytes());
  Buffer buffer = from_host(data, type, true);
  buffer.count_in(memory_, type.bytes());
  return buffer;
}

Buffer Client::upload_as_block(const void* data, const Type& type) const {
  memory_.require(type.bytes());
  Buffer buffer = Buffer::allocate(type.bytes());
  std::memcpy(buffer.data(), data, type.bytes());
  buffer.count_in(memory_, type.bytes());
  return buffer;
}

std::byte* Client::data_of(PJRT_Buffer* buffer) const {
  await_raw(api_, PJRT_CALL(api_, PJRT_Buffer_ReadyEvent, .buffer = buffer).event);
  return static_cast<std::byte*>(
      PJRT_CALL(api_, PJRT_Buffer_OpaqueDeviceMemoryDataPointer, .buffer = buffer)
          .device_memory_ptr);
}

std::byte* Client::map(Buffer& buffer) const {
  if (buffer.data_ == nullptr) buffer.data_ = data_of(buffer.get());
  return buffer.data_;
}

void Client::set_type(Buffer& buffer, const Type& type) const {
  if (!std::exchange(buffer.is_reused_, false) || type_of(buffer) == type) return;
  // The plugin cannot change a buffer's type, so its memory serves as a block from now on.
  buffer.owner_ = {new Buffer::Handle(std::move(buffer.handle_)),
                   [](void* handle) { delete static_cast<Buffer::Handle*>(handle); }};
}

PJRT_Buffer* Client::argument_for(Buffer& buffer, const Type& type, bool is_donated) const {
  set_type(buffer, type);
  if (buffer.handle_) return buffer.get();
  if (is_donated) {
    buffer = from_host(buffer.data_, type, true);
    return buffer.get();
  }
  if (!buffer.view_) buffer.view_ = from_host(buffer.data_, type, !is_cpu()).handle_;
  return buffer.view_.get();
}

void Client::download(const Buffer& buffer, const Type& type, int64_t offset,
                      std::span<std::byte> out) const {
  const Sharding& sharding = buffer.sharding();
  if (sharding.is_replicated()) return download_own(buffer, type, offset, out);
  if (sharding.is_manual()) {
    throw Error(
        "a tensor of a manual region has a value on each device, and no whole to be read: call "
        "disable_manual_sharding first");
  }
  std::vector<std::byte> whole(std::ssize(out) == type.bytes() ? 0 : type.bytes());
  std::vector<std::byte> shard(sharding.shard_type(type).bytes());
  for (int64_t device = 0; device <= std::ssize(buffer.on_other_devices_); ++device) {
    download_shard(buffer, type, device, shard);
    sharding.copy_from_shard(type, device, shard.data(), whole.empty() ? out.data() : whole.data());
  }
  if (!whole.empty()) std::memcpy(out.data(), whole.data() + offset, out.size());
}

void Client::download_shard(const Buffer& buffer, const Type& type, int64_t device,
                            std::span<std::byte> out) const {
  const bool is_own = device == 0 || buffer.sharding().is_replicated();
  download_own(is_own ? buffer : buffer.on_other_devices_.at(device - 1),
               buffer.sharding().shard_type(type), 0, out);
}

void Client::download_own(const Buffer& buffer, const Type& type, int64_t offset,
                          std::span<std::byte> out) const {
  if (is_cpu() || !buffer.handle_) {
    const std::byte* data = buffer.handle_ ? data_of(buffer.get()) : buffer.data_;
    std::memcpy(out.data(), data + offset, out.size());
    return;
  }
  if (std::ssize(out) < type.bytes() && download_range(buffer, offset, out)) return;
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
  await_raw(api_,
            PJRT_CALL(api_, PJRT_Buffer_ToHostBuffer, .src = buffer.get(),
                      .host_layout = &row_major, .dst = target.data(), .dst_size = target.size())
                .event);
  if (!whole.empty()) std::memcpy(out.data(), whole.data() + offset, out.size());
}

bool Client::download_range(const Buffer& buffer, int64_t offset, std::span<std::byte> out) const {
  try {
    if (!plugin_.is_cuda()) {
      const PJRT_Buffer_MemoryLayout layout =
          PJRT_CALL(api_, PJRT_Buffer_GetMemoryLayout, .buffer = buffer.get()).layout;
      if (layout.type != PJRT_Buffer_MemoryLayout_Type_Tiled || layout.tiled.num_tiles != 0 ||
          !std::ranges::is_sorted(
              std::span(layout.tiled.minor_to_major, layout.tiled.minor_to_major_size),
              std::greater()))
        return false;
    }
    await_raw(api_, PJRT_CALL(api_, PJRT_Buffer_CopyRawToHost, .buffer = buffer.get(),
                              .dst = out.data(), .offset = offset, .transfer_size = std::ssize(out))
                        .event);
    return true;
  } catch (const Error&) {  // If the fault is the buffer's own, the whole copy raises it too.
    return false;
  }
}

Buffer Client::copy_here(const Buffer& buffer, const Type& type) const {
  if (!buffer.handle_) return upload(buffer.data_, type);
  if (buffer.sharding_) {
    std::vector<std::byte> whole(type.bytes());
    download(buffer, type, 0, whole);
    return upload(whole.data(), type);
  }
  memory_.require(type.bytes());
  PJRT_Memory* target = PJRT_CALL(api_, PJRT_Device_DefaultMemory, .device = device_).memory;
  Buffer copy =
      own(PJRT_CALL(api_, PJRT_Buffer_CopyToMemory, .buffer = buffer.get(), .dst_memory = target)
              .dst_buffer);
  copy.count_in(memory_, type.bytes());
  await_raw(api_, PJRT_CALL(api_, PJRT_Buffer_ReadyEvent, .buffer = copy.get()).event);
  return copy;
}

Type Client::type_of(const Buffer& buffer) const {
  const auto element = PJRT_CALL(api_, PJRT_Buffer_ElementType, .buffer = buffer.get()).type;
  const auto* found = std::ranges::find(kBufferTypes, element);
  if (found == kBufferTypes.end()) {
    throw Error(str_cat("the xla device has no dtype for PJRT's element type ", element));
  }
  const auto shape = PJRT_CALL(api_, PJRT_Buffer_Dimensions, .buffer = buffer.get());
  return {static_cast<DType>(found - kBufferTypes.begin()),
          {shape.dims, shape.dims + shape.num_dims}};
}

uintptr_t Client::address(const Buffer& buffer) const {
  if (!buffer.handle_) return reinterpret_cast<uintptr_t>(buffer.data_);
  return PJRT_CALL(api_, PJRT_Buffer_UnsafePointer, .buffer = buffer.get()).buffer_pointer;
}

Executable Client::compile(const std::string& stablehlo, const Options& overrides) const {
  return compile_for({id_}, stablehlo, overrides);
}

Executable Client::compile_for(const Dims& device_ids, const std::string& stablehlo,
                               const Options& overrides,
                               const std::optional<Partitioning>& partitioning) const {
  const PJRT_Program program = program_of(stablehlo);
  const std::string options = encode_compile_options(overrides, device_ids, partitioning);
  const auto compiled =
      PJRT_CALL(api_, PJRT_Client_Compile, .client = client_, .program = &program,
                .compile_options = options.data(), .compile_options_size = options.size());
  return {compiled.executable, Release{api_}};
}

std::string Client::optimized_program(const Executable& executable) const {
  const auto compiled = unloaded(api_, executable);
  PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE};
  PJRT_CALL(api_, PJRT_Executable_OptimizedProgram, .executable = compiled.get(),
            .program = &program);
  std::string bytes(program.code_size, '\0');
  program.code = bytes.data();
  PJRT_CALL(api_, PJRT_Executable_OptimizedProgram, .executable = compiled.get(),
            .program = &program);
  return bytes;
}

size_t Client::output_count(const Executable& executable) const {
  return PJRT_CALL(api_, PJRT_Executable_NumOutputs, .executable = unloaded(api_, executable).get())
      .num_outputs;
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
                                    std::span<PJRT_Buffer* const> inputs, size_t output_count,
                                    const LaunchOptions& how) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .launch_id = how.replica_launch_id};
  PJRT_Buffer* const* input_list = inputs.data();
  std::vector<PJRT_Buffer*> raw_outputs(output_count);
  PJRT_Buffer** output_list = raw_outputs.data();
  PJRT_Event* finished = nullptr;
  PJRT_CALL(api_, PJRT_LoadedExecutable_Execute, .executable = executable.get(),
            .options = &options, .argument_lists = &input_list, .num_devices = 1,
            .num_args = inputs.size(), .output_lists = &output_list,
            .device_complete_events = &finished,
            .execute_device = how.replica_launch_id != 0 ? device_ : nullptr);
  std::vector<Buffer> outputs;
  outputs.reserve(output_count);
  for (PJRT_Buffer* output : raw_outputs) outputs.push_back(own(output));
  if (how.queue != nullptr && finished != nullptr) {
    how.queue->emplace_back(finished, Release{api_});
  } else {
    await_raw(api_, finished);
  }
  return outputs;
}

}  // namespace torch_pjrt::pjrt
