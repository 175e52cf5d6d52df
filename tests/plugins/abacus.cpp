// A PJRT plugin for the tests. It computes with the CPU plugin, but behaves like an accelerator's:
// another platform name, no FFI, no host pointers, the CUDA plugin's options, and a key-value
// store.
//
// ABACUS_INNER    the CPU plugin's file
// ABACUS_LOG      a file that gets a line for each thing it is told
// ABACUS_FAULT    what to do wrong; it is read anew at each call
// ABACUS_DEVICES  how many devices it has, unless the option visible_devices says
// ABACUS_CUDA     the CUDA plugin's file. If set, it calls itself cuda, and each program must also
//                 pass that plugin's compiler
// ABACUS_GPU      for that, the GpuTargetConfigProto of a host's eight GPUs
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <array>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

namespace {

struct Failure {
  PJRT_Error_Code code;
  std::string message;
};

const PJRT_Api* inner = nullptr;
std::mutex mutex;
// Any other error is the inner plugin's.
std::map<const PJRT_Error*, Failure*> failures;

std::string variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

bool has_fault(std::string_view fault) { return variable("ABACUS_FAULT") == fault; }

void note(const std::string& line) {
  std::ofstream(variable("ABACUS_LOG", "/dev/null"), std::ios::app) << line + '\n';
}

std::string in_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

PJRT_Error* fail(PJRT_Error_Code code, const std::string& message) {
  auto* failure = new Failure{code, message};
  auto* error = reinterpret_cast<PJRT_Error*>(failure);
  const std::scoped_lock lock(mutex);
  failures[error] = failure;
  return error;
}

Failure* failure_of(const PJRT_Error* error) {
  const std::scoped_lock lock(mutex);
  const auto found = failures.find(error);
  return found != failures.end() ? found->second : nullptr;
}

void destroy_error(PJRT_Error_Destroy_Args* args) {
  const Failure* failure = failure_of(args->error);
  if (failure == nullptr) return inner->PJRT_Error_Destroy(args);
  note("freed " + failure->message);
  const std::scoped_lock lock(mutex);
  failures.erase(args->error);
  delete failure;
}

void error_message(PJRT_Error_Message_Args* args) {
  const Failure* failure = failure_of(args->error);
  if (failure == nullptr) return inner->PJRT_Error_Message(args);
  args->message = failure->message.data();
  args->message_size = failure->message.size();
}

PJRT_Error* error_code(PJRT_Error_GetCode_Args* args) {
  const Failure* failure = failure_of(args->error);
  if (failure == nullptr) return inner->PJRT_Error_GetCode(args);
  args->code = failure->code;
  return nullptr;
}

PJRT_CallbackError callback_error = [](PJRT_Error_Code code, const char* message, size_t size) {
  return fail(code, {message, size});
};

// Notes what a get or a try-get has given, and passes its error on.
template <typename Args>
PJRT_Error* look_up(PJRT_Error* (*callback)(Args*), const std::string& key, Args args) {
  args.key = key.data();
  args.key_size = key.size();
  args.callback_error = &callback_error;
  if (PJRT_Error* error = callback(&args)) {
    note("missed " + key + ' ' + std::to_string(failure_of(error)->code));
    return error;
  }
  note("got " + key + ' ' + in_hex({args.value, args.value_size}));
  args.value_deleter_callback(args.value);
  return nullptr;
}

PJRT_Error* meet(const PJRT_Client_Create_Args& args, int64_t node, int64_t nodes) {
  if (args.kv_get_callback == nullptr || args.kv_try_get_callback == nullptr ||
      args.kv_put_callback == nullptr) {
    return fail(PJRT_Error_Code_INVALID_ARGUMENT, "several nodes need a key-value store");
  }
  const std::string own = "topology/" + std::to_string(node);
  const PJRT_KeyValueTryGetCallback_Args attempt{
      .struct_size = PJRT_KeyValueTryGetCallback_Args_STRUCT_SIZE,
      .user_arg = args.kv_try_get_user_arg};
  look_up(args.kv_try_get_callback, own, attempt);
  const std::string value = {'\0', '\xff', static_cast<char>(node)};
  PJRT_KeyValuePutCallback_Args put{.struct_size = PJRT_KeyValuePutCallback_Args_STRUCT_SIZE,
                                    .key = own.data(),
                                    .key_size = own.size(),
                                    .value = value.data(),
                                    .value_size = value.size(),
                                    .callback_error = &callback_error,
                                    .user_arg = args.kv_put_user_arg};
  if (PJRT_Error* error = args.kv_put_callback(&put)) return error;
  look_up(args.kv_try_get_callback, own, attempt);
  const PJRT_KeyValueGetCallback_Args wait{.struct_size = PJRT_KeyValueGetCallback_Args_STRUCT_SIZE,
                                           .timeout_in_ms = has_fault("impatient") ? 200 : 60'000,
                                           .user_arg = args.kv_get_user_arg};
  for (int64_t peer = 0; peer < nodes; ++peer) {
    const std::string key = "topology/" + std::to_string(peer);
    if (PJRT_Error* error = look_up(args.kv_get_callback, key, wait)) return error;
  }
  return nullptr;
}

std::string text_of(const PJRT_NamedValue& option) {
  switch (option.type) {
    case PJRT_NamedValue_kString:
      return {option.string_value, option.value_size};
    case PJRT_NamedValue_kInt64:
      return std::to_string(option.int64_value);
    case PJRT_NamedValue_kFloat:
      return std::to_string(option.float_value);
    case PJRT_NamedValue_kBool:
      return option.bool_value ? "true" : "false";
    default:
      std::string list;
      for (const int64_t item : std::span(option.int64_array_value, option.value_size)) {
        list += '[' + std::to_string(item) + ']';
      }
      return list;
  }
}

PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  const std::map<std::string, PJRT_NamedValue_Type> known = {
      {"node_id", PJRT_NamedValue_kInt64},         {"num_nodes", PJRT_NamedValue_kInt64},
      {"preallocate", PJRT_NamedValue_kBool},      {"visible_devices", PJRT_NamedValue_kInt64List},
      {"memory_fraction", PJRT_NamedValue_kFloat}, {"allocator", PJRT_NamedValue_kString}};
  std::map<std::string, PJRT_NamedValue> given;
  for (const PJRT_NamedValue& option : std::span(args->create_options, args->num_options)) {
    const std::string name(option.name, option.name_size);
    if (!known.contains(name) || known.at(name) != option.type) {
      return fail(PJRT_Error_Code_INVALID_ARGUMENT, "unexpected option or type: " + name);
    }
    note("option " + name + ' ' + text_of(option));
    given[name] = option;
  }
  for (const char* name : {"XLA_FLAGS", "TPU_SKIP_MDS_QUERY"}) {
    note(std::string("variable ") + name + ' ' + variable(name));
  }
  if (given["num_nodes"].int64_value > 1) {
    PJRT_Error* error = meet(*args, given["node_id"].int64_value, given["num_nodes"].int64_value);
    if (error != nullptr) return error;
  }
  constexpr std::string_view kCount = "cpu_device_count";
  const PJRT_NamedValue count{
      .struct_size = PJRT_NamedValue_STRUCT_SIZE,
      .name = kCount.data(),
      .name_size = kCount.size(),
      .type = PJRT_NamedValue_kInt64,
      .int64_value = given.contains("visible_devices")
                         ? static_cast<int64_t>(given["visible_devices"].value_size)
                         : std::stol(variable("ABACUS_DEVICES", "1")),
      .value_size = 1};
  PJRT_Client_Create_Args own{.struct_size = PJRT_Client_Create_Args_STRUCT_SIZE,
                              .create_options = &count,
                              .num_options = 1};
  PJRT_Error* error = inner->PJRT_Client_Create(&own);
  args->client = own.client;
  return error;
}

PJRT_Error* platform_name(PJRT_Client_PlatformName_Args* args) {
  const std::string_view name = variable("ABACUS_CUDA").empty() ? "abacus" : "cuda";
  args->platform_name = name.data();
  args->platform_name_size = name.size();
  return nullptr;
}

const PJRT_Api* load(const char* variable_of_file) {
  void* library = dlopen(variable(variable_of_file).c_str(), RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
}

class CudaCompiler {
 public:
  CudaCompiler() {
    PJRT_Plugin_Initialize_Args start{.struct_size = PJRT_Plugin_Initialize_Args_STRUCT_SIZE};
    api_->PJRT_Plugin_Initialize(&start);
    const auto option = [](std::string_view name, std::string_view value) {
      return PJRT_NamedValue{
          .struct_size = PJRT_NamedValue_STRUCT_SIZE,
          .name = name.data(),
          .name_size = name.size(),
          .type = PJRT_NamedValue_kString,
          // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows.
          .string_value = value.data(),
          .value_size = value.size()};
    };
    const std::string gpu = variable("ABACUS_GPU");
    const std::array options = {option("topology", "1x1x8"), option("target_config", gpu)};
    PJRT_TopologyDescription_Create_Args args{
        .struct_size = PJRT_TopologyDescription_Create_Args_STRUCT_SIZE,
        .topology_name = "",
        .create_options = options.data(),
        .num_options = options.size()};
    if (api_->PJRT_TopologyDescription_Create(&args) != nullptr) std::abort();
    topology_ = args.topology;
  }

  PJRT_Error* compile(const PJRT_Client_Compile_Args& given) const {
    PJRT_Compile_Args args{.struct_size = PJRT_Compile_Args_STRUCT_SIZE,
                           .topology = topology_,
                           .program = given.program,
                           .compile_options = given.compile_options,
                           .compile_options_size = given.compile_options_size};
    if (PJRT_Error* error = api_->PJRT_Compile(&args)) {
      PJRT_Error_Message_Args text{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE,
                                   .error = error};
      api_->PJRT_Error_Message(&text);
      note("cuda refused");
      return fail(PJRT_Error_Code_INTERNAL,
                  "the CUDA compiler: " + std::string(text.message, text.message_size));
    }
    note("cuda accepted");
    PJRT_Executable_Destroy_Args done{.struct_size = PJRT_Executable_Destroy_Args_STRUCT_SIZE,
                                      .executable = args.executable};
    api_->PJRT_Executable_Destroy(&done);
    return nullptr;
  }

 private:
  const PJRT_Api* api_ = load("ABACUS_CUDA");
  PJRT_TopologyDescription* topology_;
};

// An entry of CompileOptionsProto's overrides.
std::string turned_off(const std::string& flag) {
  const std::string entry = std::string{'\x0a', static_cast<char>(flag.size())} + flag +
                            std::string("\x12\x02\x10\x00", 4);
  return std::string{'\x3a', static_cast<char>(entry.size())} + entry;
}

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  const std::string_view text(args->program->code, args->program->code_size);
  const std::string_view options(args->compile_options, args->compile_options_size);
  if (!variable("ABACUS_CUDA").empty()) {
    static const CudaCompiler cuda;
    if (PJRT_Error* error = cuda.compile(*args)) return error;
  } else if (text.find("custom_call") != std::string_view::npos) {
    return fail(PJRT_Error_Code_UNIMPLEMENTED, "the abacus has no custom calls");
  }
  if (has_fault("fewer_options") && options.find("xla_gpu_enable_fast") != std::string_view::npos) {
    return fail(PJRT_Error_Code_INVALID_ARGUMENT, "no such compile option");
  }
  note("compiled " + in_hex(options));
  if (text.find("xf64>") != std::string_view::npos || text.find("<f64>") != std::string_view::npos)
    note("float64 compiled");
  // What the CPU plugin needs to be right, and no accelerator is told.
  const std::string all = std::string(options) + turned_off("xla_cpu_use_xnnpack") +
                          turned_off("xla_cpu_enable_fast_min_max");
  PJRT_Client_Compile_Args own = *args;
  own.compile_options = all.data();
  own.compile_options_size = all.size();
  PJRT_Error* error = inner->PJRT_Client_Compile(&own);
  args->executable = own.executable;
  return error;
}

// The number of each launch whose event has not been awaited.
std::map<const PJRT_Event*, int> launches;

PJRT_Error* await(PJRT_Event_Await_Args* args) {
  std::unique_lock lock(mutex);
  const auto launch = launches.extract(args->event);
  lock.unlock();
  if (launch) note("traffic await " + std::to_string(launch.mapped()));
  if (launch && has_fault("broken_later"))
    return fail(PJRT_Error_Code_INTERNAL, "a bead has cracked");
  return inner->PJRT_Event_Await(args);
}

PJRT_Error* upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  note("traffic upload");
  return inner->PJRT_Client_BufferFromHostBuffer(args);
}

PJRT_Error* download(PJRT_Buffer_ToHostBuffer_Args* args) {
  note("downloaded " + std::to_string(args->dst_size));
  return inner->PJRT_Buffer_ToHostBuffer(args);
}

PJRT_Error* download_range(PJRT_Buffer_CopyRawToHost_Args* args) {
  note("downloaded " + std::to_string(args->transfer_size));
  return inner->PJRT_Buffer_CopyRawToHost(args);
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  if (has_fault("full")) return fail(PJRT_Error_Code_RESOURCE_EXHAUSTED, "no beads are left");
  if (has_fault("broken")) return fail(PJRT_Error_Code_INTERNAL, "a rod has snapped");
  if (args->execute_device != nullptr) note("replica " + std::to_string(args->options->launch_id));
  if (PJRT_Error* error = inner->PJRT_LoadedExecutable_Execute(args)) return error;
  static int count = 0;
  const std::scoped_lock lock(mutex);
  launches[args->device_complete_events[0]] = ++count;
  note("traffic launch " + std::to_string(count));
  return nullptr;
}

PJRT_Api make_api() {
  inner = load("ABACUS_INNER");
  PJRT_Api api = *inner;
  api.extension_start = nullptr;
  api.PJRT_Error_Destroy = destroy_error;
  api.PJRT_Error_Message = error_message;
  api.PJRT_Error_GetCode = error_code;
  api.PJRT_Client_Create = create_client;
  api.PJRT_Client_PlatformName = platform_name;
  api.PJRT_Client_Compile = compile;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_Event_Await = await;
  api.PJRT_Client_BufferFromHostBuffer = upload;
  api.PJRT_Buffer_ToHostBuffer = download;
  api.PJRT_Buffer_CopyRawToHost = download_range;
  api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer = nullptr;
  if (has_fault("older")) api.pjrt_api_version.minor_version = 12;
  if (has_fault("newer")) api.pjrt_api_version.major_version = 1;
  if (has_fault("no_compiler")) api.PJRT_Client_Compile = nullptr;
  // What lies past the end of the table is still there, but must not be called.
  if (has_fault("short_table")) api.struct_size = offsetof(PJRT_Api, PJRT_Buffer_CopyToMemory);
  return api;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {  // NOLINT(readability-identifier-naming)
  static const PJRT_Api api = make_api();
  return &api;
}
