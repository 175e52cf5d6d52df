#include "pjrt/device_group.h"

#include <algorithm>

#include "pjrt/api.h"

namespace torch_pjrt::pjrt {

Dims DeviceGroup::ids() const {
  Dims ids;
  for (const Client* client : clients_) ids.push_back(client->id());
  return ids;
}

Buffer DeviceGroup::joined_shards(std::vector<Buffer> shards, const Sharding& sharding) {
  Buffer first = std::move(shards.front());
  shards.erase(shards.begin());
  first.on_other_devices_ = std::move(shards);
  if (!sharding.is_replicated()) first.sharding_ = std::make_unique<const Sharding>(sharding);
  return first;
}

Buffer DeviceGroup::scatter(const void* data, const Type& type, const Sharding& sharding) const {
  const Type shard_type = sharding.shard_type(type);
  std::vector<std::byte> staged(shard_type.bytes());
  std::vector<Buffer> shards;
  for (const Client* client : clients_) {
    if (!sharding.divides(type.dims)) std::ranges::fill(staged, std::byte{0});
    sharding.copy_to_shard(type, std::ssize(shards), static_cast<const std::byte*>(data),
                           staged.data());
    shards.push_back(client->upload(staged.data(), shard_type));
  }
  return joined_shards(std::move(shards), sharding);
}

void DeviceGroup::add_argument(Arguments& arguments, Buffer& buffer, const Type& type,
                               bool is_donated) const {
  arguments.resize(clients_.size());
  arguments[0].push_back(clients_[0]->argument_for(buffer, type, is_donated));
  std::vector<Buffer>& others = buffer.on_other_devices_;
  for (size_t i = 1; i < clients_.size(); ++i) {
    if (others.size() < i) others.push_back(clients_[i]->copy_here(buffer, type));
    arguments[i].push_back(others[i - 1].get());
  }
}

std::vector<Buffer> DeviceGroup::execute(const Executable& executable, const Arguments& arguments,
                                         const std::vector<Sharding>& results,
                                         Events* queue) const {
  const Client& first = *clients_[0];
  Arguments outputs(clients_.size(), std::vector<PJRT_Buffer*>(results.size()));
  std::vector<PJRT_Buffer* const*> input_lists;
  std::vector<PJRT_Buffer**> output_lists;
  for (size_t i = 0; i < clients_.size(); ++i) {
    input_lists.push_back(arguments.empty() ? nullptr : arguments[i].data());
    output_lists.push_back(outputs[i].data());
  }
  std::vector<PJRT_Event*> raw_events(clients_.size());
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  PJRT_CALL(first.api(), PJRT_LoadedExecutable_Execute, .executable = executable.get(),
            .options = &options, .argument_lists = input_lists.data(),
            .num_devices = clients_.size(), .num_args = arguments.empty() ? 0 : arguments[0].size(),
            .output_lists = output_lists.data(), .device_complete_events = raw_events.data());
  std::vector<Buffer> buffers;
  for (const Sharding& sharding : results) {
    std::vector<Buffer> shards;
    for (const std::vector<PJRT_Buffer*>& own : outputs)
      shards.push_back(first.own(own[buffers.size()]));
    buffers.push_back(joined_shards(std::move(shards), sharding));
  }
  Events awaited;
  for (PJRT_Event* event : raw_events)
    (queue != nullptr ? *queue : awaited).emplace_back(event, Release{first.api()});
  for (const Event& event : awaited) await(event);
  return buffers;
}

}  // namespace torch_pjrt::pjrt
