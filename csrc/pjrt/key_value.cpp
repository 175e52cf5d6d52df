#include "pjrt/key_value.h"

#include <pjrt_c_api.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/text.h"

namespace torch_pjrt::pjrt {
namespace {

template <typename Args>
PJRT_Error* error_for(Args* args, PJRT_Error_Code code, const std::string& message) {
  return (*args->callback_error)(code, message.data(), message.size());
}

// No exception may cross into the plugin.
template <typename Args, PJRT_Error* (*kAnswer)(const KeyValueStore&, const std::string&, Args*)>
PJRT_Error* callback(Args* args) {
  const std::string key(args->key, args->key_size);
  try {
    return kAnswer(*static_cast<const KeyValueStore*>(args->user_arg), key, args);
  } catch (const std::exception& error) {
    return error_for(args, PJRT_Error_Code_UNAVAILABLE,
                     str_cat("the job's store failed on key '", key, "': ", error.what()));
  }
}

template <typename Args>
PJRT_Error* hand_over(const std::string& value, Args* args) {
  args->value = new char[value.size() + 1]();
  std::ranges::copy(value, args->value);
  args->value_size = value.size();
  args->value_deleter_callback = [](char* bytes) { delete[] bytes; };
  return nullptr;
}

PJRT_Error* put(const KeyValueStore& store, const std::string& key,
                PJRT_KeyValuePutCallback_Args* args) {
  store.put(key, {args->value, args->value_size});
  return nullptr;
}

PJRT_Error* try_get(const KeyValueStore& store, const std::string& key,
                    PJRT_KeyValueTryGetCallback_Args* args) {
  if (const auto value = store.find(key)) return hand_over(*value, args);
  return error_for(args, PJRT_Error_Code_NOT_FOUND, str_cat("no rank has set key '", key, "'"));
}

// Polls, as a store that blocks would hold up the plugin's other threads, and their puts.
PJRT_Error* get(const KeyValueStore& store, const std::string& key,
                PJRT_KeyValueGetCallback_Args* args) {
  using std::chrono::milliseconds;
  const auto deadline = std::chrono::steady_clock::now() + milliseconds(args->timeout_in_ms);
  for (milliseconds pause(1);; pause = std::min(2 * pause, milliseconds(50))) {
    if (const auto value = store.find(key)) return hand_over(*value, args);
    if (args->timeout_in_ms >= 0 && std::chrono::steady_clock::now() >= deadline) break;
    std::this_thread::sleep_for(pause);
  }
  return error_for(args, PJRT_Error_Code_DEADLINE_EXCEEDED,
                   str_cat("no rank set key '", key, "' within ", args->timeout_in_ms,
                           " ms; every rank has to start the xla device"));
}

}  // namespace

void serve(KeyValueStore& store, PJRT_Client_Create_Args& args) {
  args.kv_put_callback = callback<PJRT_KeyValuePutCallback_Args, put>;
  args.kv_try_get_callback = callback<PJRT_KeyValueTryGetCallback_Args, try_get>;
  args.kv_get_callback = callback<PJRT_KeyValueGetCallback_Args, get>;
  args.kv_put_user_arg = args.kv_try_get_user_arg = args.kv_get_user_arg = &store;
}

}  // namespace torch_pjrt::pjrt
