// The store through which a plugin's processes find each other.
#pragma once

#include <functional>
#include <optional>
#include <string>

struct PJRT_Client_Create_Args;

namespace torch_pjrt::pjrt {

// The plugin calls both from any thread, for as long as the process lives. Neither may block.
struct KeyValueStore {
  std::function<void(const std::string& key, const std::string& value)> put;
  std::function<std::optional<std::string>(const std::string& key)> find;
};

// Sets all three callbacks, since a plugin that misses one takes the store to be absent.
void serve(KeyValueStore& store, PJRT_Client_Create_Args& args);

}  // namespace torch_pjrt::pjrt
