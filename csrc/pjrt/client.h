// One device of a plugin, its buffers and its executables. A call here blocks until its work is
// complete, but for a launch that is given a list for its event.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/type.h"
#include "pjrt/buffer.h"
#include "pjrt/memory.h"
#include "pjrt/plugin.h"

namespace torch_pjrt::pjrt {

using Executable = std::unique_ptr<PJRT_LoadedExecutable, Release>;
using Event = std::unique_ptr<PJRT_Event, Release>;
using Events = std::vector<Event>;

// Throws the error of the work that it stands for.
void await(const Event& event);

struct LaunchOptions {
  // If set, the launch is only queued, and its event is added to these.
  Events* queue = nullptr;
  // If not zero, only this device's replica is run. Its collectives wait for the replicas that are
  // run with the same number.
  int replica_launch_id = 0;
};

struct Description {
  std::string library_path;
  std::string api_version;
  std::string platform;
  std::string platform_version;
  std::string kind;
  std::map<std::string, NamedValue> attributes;
};

// Its buffers refer to it, so it must never be destroyed.
class Client {
 public:
  Client(const Plugin& plugin, PJRT_Device* device);

  const Plugin& plugin() const { return plugin_; }
  const PJRT_Api* api() const { return api_; }
  const std::string& platform() const { return plugin_.platform(); }
  bool is_cpu() const { return plugin_.is_cpu(); }
  // The device's number among all those that the plugin knows, in any process.
  int64_t id() const { return id_; }
  Memory& memory() const { return memory_; }
  // The bytes that the plugin would allocate at most, if it says.
  std::optional<int64_t> memory_limit() const;
  Description describe() const;

  Buffer upload(const void* data, const Type& type) const;
  // For a CPU device. It is quicker, but the first executable that is to overwrite it copies it.
  Buffer upload_as_block(const void* data, const Type& type) const;
  // For a CPU device: makes Buffer::data valid.
  std::byte* map(Buffer& buffer) const;
  // Must follow Buffer::reuse, once the new array's type is known.
  void set_type(Buffer& buffer, const Type& type) const;
  // What an executable is given for it.
  PJRT_Buffer* argument_for(Buffer& buffer, const Type& type, bool is_donated) const;
  // Copies the bytes of the row-major array from `offset` on into `out`.
  void download(const Buffer& buffer, const Type& type, int64_t offset,
                std::span<std::byte> out) const;
  // One device's shard, with its padding.
  void download_shard(const Buffer& buffer, const Type& type, int64_t device,
                      std::span<std::byte> out) const;
  // From another device of the plugin.
  Buffer copy_here(const Buffer& buffer, const Type& type) const;
  Type type_of(const Buffer& buffer) const;
  uintptr_t address(const Buffer& buffer) const;

  Executable compile(const std::string& stablehlo, const Options& overrides) const;
  // With a replica, or else a partition, on each of the devices, this one among them.
  Executable compile_for(const Dims& device_ids, const std::string& stablehlo,
                         const Options& overrides,
                         const std::optional<Partitioning>& partitioning = {}) const;
  // A serialized HloModuleProtoWithConfig.
  std::string optimized_program(const Executable& executable) const;
  size_t output_count(const Executable& executable) const;
  // Machine code, which only the same plugin on the same kind of hardware may load.
  std::string serialize(const Executable& executable) const;
  Executable deserialize(const std::string& bytes) const;
  // What a run needs beside its inputs and outputs; zero if the plugin does not say.
  int64_t scratch_bytes(const Executable& executable) const;
  std::vector<Buffer> execute(const Executable& executable, std::span<PJRT_Buffer* const> inputs,
                              size_t output_count, const LaunchOptions& how = {}) const;

 private:
  friend class DeviceGroup;

  Buffer own(PJRT_Buffer* buffer) const { return Buffer({buffer, Release{api_}}); }
  // Unless it `copies`, the result may use `data` itself.
  Buffer from_host(const void* data, const Type& type, bool copies) const;
  std::byte* data_of(PJRT_Buffer* buffer) const;
  void download_own(const Buffer& buffer, const Type& type, int64_t offset,
                    std::span<std::byte> out) const;
  // Whether it could: the plugin must keep the array row-major, and offer the call.
  bool download_range(const Buffer& buffer, int64_t offset, std::span<std::byte> out) const;

  const Plugin& plugin_;
  const PJRT_Api* api_;
  PJRT_Client* client_;
  PJRT_Device* device_;
  int64_t id_;
  mutable Memory memory_;
};

}  // namespace torch_pjrt::pjrt
