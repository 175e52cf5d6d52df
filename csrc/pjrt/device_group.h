// All of a process's devices, as one that holds sharded arrays and runs partitioned programs. A
// buffer belongs to the first, in whose memory its shard is counted.
#pragma once

#include "pjrt/client.h"

namespace torch_pjrt::pjrt {

class DeviceGroup {
 public:
  explicit DeviceGroup(std::vector<const Client*> clients = {}) : clients_(std::move(clients)) {}

  int64_t count() const { return std::ssize(clients_); }
  Dims ids() const;

  // Each device gets only its shard of the row-major array.
  Buffer scatter(const void* data, const Type& type, const Sharding& sharding) const;

  // For each device, the arguments of a launch.
  using Arguments = std::vector<std::vector<PJRT_Buffer*>>;
  // A whole array that only the first device has is copied to the others.
  void add_argument(Arguments& arguments, Buffer& buffer, const Type& type, bool is_donated) const;
  std::vector<Buffer> execute(const Executable& executable, const Arguments& arguments,
                              const std::vector<Sharding>& results, Events* queue) const;

 private:
  static Buffer joined_shards(std::vector<Buffer> shards, const Sharding& sharding);

  std::vector<const Client*> clients_;
};

}  // namespace torch_pjrt::pjrt
