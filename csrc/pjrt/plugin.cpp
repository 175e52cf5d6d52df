#include "pjrt/plugin.h"

#include <dlfcn.h>

#include <utility>

#include "base/process.h"
#include "pjrt/api.h"
#include "pjrt/host_memory.h"

namespace torch_pjrt::pjrt {
namespace {

// Plugins from before February 2024 cannot parse today's StableHLO text.
constexpr int kOldestMinorVersion = 41;

void check_version(const PJRT_Api& api, const std::string& path) {
  if (api.struct_size < offsetof(PJRT_Api, pjrt_api_version) + sizeof(PJRT_Api_Version)) {
    throw Error(str_cat("the PJRT plugin ", path, " does not say its API version"));
  }
  const int major = api.pjrt_api_version.major_version;
  const int minor = api.pjrt_api_version.minor_version;
  if (major == PJRT_API_MAJOR && minor >= kOldestMinorVersion) return;
  throw Error(str_cat("the PJRT plugin ", path, " has API version ", major, '.', minor,
                      ", expected ", PJRT_API_MAJOR, '.', kOldestMinorVersion, " or a later ",
                      PJRT_API_MAJOR, ".x"));
}

// Without one of these no program could run. Any other is checked when it is called.
void check_entry_points(const PJRT_Api* api, const std::string& path) {
  std::vector<std::string> missing;
#define REQUIRE(name) \
  if (!provides(api, &PJRT_Api::name, offsetof(PJRT_Api, name))) missing.emplace_back(#name)
  REQUIRE(PJRT_Error_Destroy);
  REQUIRE(PJRT_Error_Message);
  REQUIRE(PJRT_Error_GetCode);
  REQUIRE(PJRT_Plugin_Initialize);
  REQUIRE(PJRT_Event_Destroy);
  REQUIRE(PJRT_Event_Await);
  REQUIRE(PJRT_Client_Create);
  REQUIRE(PJRT_Client_PlatformName);
  REQUIRE(PJRT_Client_Devices);
  REQUIRE(PJRT_Client_AddressableDevices);
  REQUIRE(PJRT_Client_Compile);
  REQUIRE(PJRT_Client_BufferFromHostBuffer);
  REQUIRE(PJRT_Device_GetDescription);
  REQUIRE(PJRT_DeviceDescription_Id);
  REQUIRE(PJRT_LoadedExecutable_Destroy);
  REQUIRE(PJRT_LoadedExecutable_Execute);
  REQUIRE(PJRT_Buffer_Destroy);
  REQUIRE(PJRT_Buffer_ToHostBuffer);
#undef REQUIRE
  if (missing.empty()) return;
  throw Error(str_cat("the PJRT plugin ", path, " does not provide ",
                      join(missing, ", ", std::identity())));
}

// The result points into its arguments.
PJRT_NamedValue named_value(const std::string& name, const NamedValue& value) {
  PJRT_NamedValue out{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                      .name = name.data(),
                      .name_size = name.size(),
                      .value_size = 1};
  if (const auto* text = std::get_if<std::string>(&value)) {
    out.type = PJRT_NamedValue_kString;
    out.string_value = text->data();
    out.value_size = text->size();
  } else if (const auto* list = std::get_if<Dims>(&value)) {
    out.type = PJRT_NamedValue_kInt64List;
    out.int64_array_value = list->data();
    out.value_size = list->size();
  } else if (const auto* flag = std::get_if<bool>(&value)) {
    out.type = PJRT_NamedValue_kBool;
    out.bool_value = *flag;
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    out.type = PJRT_NamedValue_kInt64;
    out.int64_value = *integer;
  } else {
    out.type = PJRT_NamedValue_kFloat;
    out.float_value = static_cast<float>(std::get<double>(value));
  }
  return out;
}

PJRT_Client* create_client(const PJRT_Api* api, const ClientOptions& options,
                           std::optional<KeyValueStore> store) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  PJRT_Client_Create_Args args{.struct_size = PJRT_Client_Create_Args_STRUCT_SIZE,
                               .create_options = values.data(),
                               .num_options = values.size()};
  // Leaked: even after a failure the plugin may have threads that use it.
  if (store) serve(*new KeyValueStore(std::move(*store)), args);
  check(api, api->PJRT_Client_Create(&args), "PJRT_Client_Create");
  return args.client;
}

}  // namespace

const PJRT_Api* api_of(void* library, const std::string& path) {
  if (library == nullptr)
    throw Error(str_cat("cannot load the PJRT plugin ", path, ": ", dlerror()));
  auto* get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  const PJRT_Api* api = get_api == nullptr ? nullptr : get_api();
  if (api == nullptr) throw Error(str_cat(path, " is not a PJRT plugin: it offers no GetPjrtApi"));
  check_version(*api, path);
  check_entry_points(api, path);
  return api;
}

std::vector<PJRT_NamedValue> named_values(const ClientOptions& options) {
  std::vector<PJRT_NamedValue> values;
  for (const auto& [name, value] : options) values.push_back(named_value(name, value));
  return values;
}

PJRT_Program program_of(const std::string& stablehlo) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(stablehlo.data()),
          .code_size = stablehlo.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

Plugin::Plugin(const std::string& library_path, const ClientOptions& options,
               std::optional<KeyValueStore> store, bool pools_memory)
    : library_path_(library_path) {
  void* library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  api_ = api_of(library, library_path);
  watch_for_forks();
  try {
    PJRT_CALL(api_, PJRT_Plugin_Initialize, .extension_start = nullptr);
    client_ = create_client(api_, options, std::move(store));
  } catch (const Error& error) {
    throw Error(str_cat("the PJRT plugin ", library_path, " could not start: ", error.what()));
  }
  const auto own = PJRT_CALL(api_, PJRT_Client_AddressableDevices, .client = client_);
  devices_.assign(own.addressable_devices, own.addressable_devices + own.num_addressable_devices);
  if (devices_.empty()) throw Error(str_cat("the PJRT plugin ", library_path, " found no device"));
  spans_processes_ =
      PJRT_CALL(api_, PJRT_Client_Devices, .client = client_).num_devices > devices_.size();
  const auto name = PJRT_CALL(api_, PJRT_Client_PlatformName, .client = client_);
  platform_.assign(name.platform_name, name.platform_name_size);
  if (is_cpu() && pools_memory) pool_large_allocations(library);
}

}  // namespace torch_pjrt::pjrt
