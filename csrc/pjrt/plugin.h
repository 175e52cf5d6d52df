// A PJRT plugin, loaded and checked, with its connection to the devices. Plugins cannot be
// unloaded, so it lives as long as the process.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pjrt/error.h"
#include "pjrt/key_value.h"
#include "pjrt/options.h"

struct PJRT_Api;
struct PJRT_Client;
struct PJRT_Device;

namespace torch_pjrt::pjrt {

class Plugin {
 public:
  // With a store, this blocks until the job's other processes have done the same.
  Plugin(const std::string& library_path, const ClientOptions& options,
         std::optional<KeyValueStore> store, bool pools_memory);
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  const std::string& library_path() const { return library_path_; }
  const PJRT_Api* api() const { return api_; }
  PJRT_Client* client() const { return client_; }
  const std::string& platform() const { return platform_; }
  // Whether device memory is this process's own, in row-major order.
  bool is_cpu() const { return platform_ == "cpu"; }
  bool is_cuda() const { return platform_ == "cuda"; }
  // Those that this process can use. There is at least one.
  const std::vector<PJRT_Device*>& devices() const { return devices_; }
  // Whether it knows devices of other processes too, and so has collectives that reach them.
  bool spans_processes() const { return spans_processes_; }

 private:
  std::string library_path_;
  const PJRT_Api* api_ = nullptr;
  PJRT_Client* client_ = nullptr;
  std::string platform_;
  std::vector<PJRT_Device*> devices_;
  bool spans_processes_ = false;
};

}  // namespace torch_pjrt::pjrt
