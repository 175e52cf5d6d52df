// One device of a plugin, its buffers and its executables. Every call here blocks until
// its work is complete; asynchrony belongs to the layer above.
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
  // From another device of the plugin.
  Buffer copy_here(const Buffer& buffer, const Type& type) const;
  Type type_of(const Buffer& buffer) const;
  uintptr_t address(const Buffer& buffer) const;

  Executable compile(const std::string& stablehlo, const Options& overrides) const;
  // With a replica on each of the devices, this one among them. Any of them may run the result.
  Executable compile_for(const Dims& device_ids, const std::string& stablehlo,
                         const Options& overrides) const;
  size_t output_count(const Executable& executable) const;
  // Machine code, which only the same plugin on the same kind of hardware may load.
  std::string serialize(const Executable& executable) const;
  Executable deserialize(const std::string& bytes) const;
  // What a run needs beside its inputs and outputs; zero if the plugin does not say.
  int64_t scratch_bytes(const Executable& executable) const;
  std::vector<Buffer> execute(const Executable& executable, std::span<PJRT_Buffer* const> inputs,
                              size_t output_count) const;
  // Runs this device's replica only. Its collectives wait for the others to be run likewise.
  std::vector<Buffer> execute_replica(const Executable& executable,
                                      std::span<PJRT_Buffer* const> inputs,
                                      size_t output_count) const;

 private:
  Buffer own(PJRT_Buffer* buffer) const { return Buffer({buffer, Release{api_}}); }
  // Unless it `copies`, the result may use `data` itself.
  Buffer from_host(const void* data, const Type& type, bool copies) const;
  std::byte* data_of(PJRT_Buffer* buffer) const;
  std::vector<Buffer> launch(const Executable& executable, std::span<PJRT_Buffer* const> inputs,
                             size_t output_count, PJRT_Device* only_device) const;

  const Plugin& plugin_;
  const PJRT_Api* api_;
  PJRT_Client* client_;
  PJRT_Device* device_;
  int64_t id_;
  mutable Memory memory_;
};

}  // namespace torch_pjrt::pjrt
