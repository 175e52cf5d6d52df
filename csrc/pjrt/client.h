// A PJRT plugin with one device, its buffers and its executables. Every call here blocks until
// its work is complete; asynchrony belongs to the layer above.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/type.h"
#include "pjrt/memory.h"
#include "pjrt/options.h"

struct PJRT_Api;
struct PJRT_Buffer;
struct PJRT_Client;
struct PJRT_Device;
struct PJRT_LoadedExecutable;

namespace torch_pjrt::pjrt {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Release {
  const PJRT_Api* api = nullptr;
  int64_t counted_bytes = 0;
  void operator()(PJRT_Buffer* buffer) const noexcept;
  void operator()(PJRT_LoadedExecutable* executable) const noexcept;
};

using Buffer = std::unique_ptr<PJRT_Buffer, Release>;
using Executable = std::unique_ptr<PJRT_LoadedExecutable, Release>;

// Freeing a buffer costs as much as recording an op, so small ones wait for a call of this.
void free_dropped_buffers();
// Makes the buffer count as used memory until it is freed.
void count_as_used(Buffer& buffer, int64_t bytes);

struct Description {
  std::string library_path;
  std::string api_version;
  std::string platform;
  std::string kind;
  std::map<std::string, std::variant<Option, Dims>> attributes;
};

// Plugins cannot be unloaded, so a client lives as long as the process.
class Client {
 public:
  Client(const std::string& library_path, const Options& create_options);

  const PJRT_Api* api() const { return api_; }
  const std::string& platform() const { return platform_; }
  // Whether device memory is this process's own, in row-major order.
  bool is_host() const { return platform_ == "cpu"; }
  Description describe() const;

  Buffer upload(const void* data, const Type& type) const;
  // Copies the bytes of the row-major array from `offset` on into `out`.
  void download(const Buffer& buffer, const Type& type, int64_t offset,
                std::span<std::byte> out) const;
  uintptr_t address(const Buffer& buffer) const;

  Executable compile(const std::string& stablehlo, const Options& overrides) const;
  // Machine code, which only the same plugin on the same kind of hardware may load.
  std::string serialize(const Executable& executable) const;
  Executable deserialize(const std::string& bytes) const;
  // What a run needs beside its inputs and outputs; zero if the plugin does not say.
  int64_t scratch_bytes(const Executable& executable) const;
  std::vector<Buffer> execute(const Executable& executable, std::span<PJRT_Buffer* const> inputs,
                              size_t output_count) const;

 private:
  std::string library_path_;
  const PJRT_Api* api_ = nullptr;
  PJRT_Client* client_ = nullptr;
  PJRT_Device* device_ = nullptr;
  std::string platform_;
};

}  // namespace torch_pjrt::pjrt
