// A buffer holds one array. Its memory is the plugin's, or, on a CPU device, a block of the host's
// that the interpreter has filled. The plugin sees such a block only once an executable needs it.
//
// Under SPMD it is the first device's shard, and holds those of the others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/sharding.h"
#include "pjrt/memory.h"

struct PJRT_Api;
struct PJRT_Buffer;
struct PJRT_Event;
struct PJRT_LoadedExecutable;

namespace torch_pjrt::pjrt {

struct Release {
  const PJRT_Api* api = nullptr;
  // Freeing a buffer costs as much as recording an op, so small ones wait for the call below.
  bool may_wait = false;
  void operator()(PJRT_Buffer* buffer) const noexcept;
  void operator()(PJRT_LoadedExecutable* executable) const noexcept;
  void operator()(PJRT_Event* event) const noexcept;
};

void free_dropped_buffers();

class Buffer {
 public:
  using Handle = std::unique_ptr<PJRT_Buffer, Release>;
  using Owner = std::unique_ptr<void, void (*)(void*)>;

  Buffer() = default;
  explicit Buffer(Handle handle) : handle_(std::move(handle)) {}
  // A block of the host's, which `owner` keeps alive.
  Buffer(void* data, Owner owner)
      : owner_(std::move(owner)), data_(static_cast<std::byte*>(data)) {}
  // An uninitialized block. Throws std::bad_alloc.
  static Buffer allocate(int64_t bytes);

  // A block with a copy of these bytes, which counts as no device's memory.
  static Buffer staged(const void* data, int64_t bytes);

  explicit operator bool() const { return handle_ || owner_; }
  void reset() { *this = Buffer(); }
  // Null for a block of the host's.
  PJRT_Buffer* get() const { return handle_.get(); }
  // The first byte of a block, or of any buffer for which Client::map has been called.
  std::byte* data() const { return data_; }
  // Takes the memory away, to be overwritten by an array of the same size.
  Buffer reuse();
  // Makes it count as used memory until it is freed.
  void count_in(Memory& memory, int64_t bytes);

  // Whether it is an upload that has been left on the host, to be divided or used later.
  bool is_staged() const { return owner_ && !counted_; }
  const Sharding& sharding() const;

 private:
  friend class Client;
  friend class DeviceGroup;
  struct Uncount {
    int64_t bytes;
    void operator()(Memory* memory) const { memory->add(-bytes); }
  };

  Owner owner_{nullptr, nullptr};
  Handle handle_;
  // The plugin's view of a block. Only the launcher touches it.
  Handle view_;
  std::byte* data_ = nullptr;
  // Whether the handle may still have the type of an earlier array.
  bool is_reused_ = false;
  std::unique_ptr<Memory, Uncount> counted_{nullptr, Uncount{0}};
  // Null for a whole array. The other devices get theirs from the launcher, when they first need
  // it.
  std::unique_ptr<const Sharding> sharding_;
  std::vector<Buffer> on_other_devices_;
};

}  // namespace torch_pjrt::pjrt
