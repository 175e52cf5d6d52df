// c10d's store and Gloo, as the transport and the plugin need them.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "distributed/backend.h"

namespace torch_pjrt::distributed {
namespace {

class GlooWire final : public transport::Wire {
 public:
  explicit GlooWire(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  void send(int64_t peer, transport::Lane lane, std::span<std::byte> message) override {
    std::vector tensors = {as_tensor(message)};
    gloo_->send(tensors, static_cast<int>(peer), static_cast<int>(lane))->wait(kForever);
  }

  void receive(int64_t peer, transport::Lane lane, std::span<std::byte> space) override {
    std::vector tensors = {as_tensor(space)};
    gloo_->recv(tensors, static_cast<int>(peer), static_cast<int>(lane))->wait(kForever);
  }

 private:
  // An idle wire is no fault; the engine knows when a peer is late.
  static constexpr std::chrono::years kForever{10};

  static at::Tensor as_tensor(std::span<std::byte> bytes) {
    return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

transport::Rendezvous rendezvous_at(const c10::intrusive_ptr<c10d::Store>& store,
                                    GlooFactory make_gloo, std::function<void()> check_interrupt) {
  return {
      .put = [store](const std::string& key, const std::string& value) { store->set(key, value); },
      .get =
          [store](const std::string& key) {
            return store->check({key}) ? store->get_to_str(key) : "";
          },
      .connect_wire =
          [store, make_gloo = std::move(make_gloo)](const std::string& prefix) {
            return std::make_shared<GlooWire>(
                make_gloo(c10::make_intrusive<c10d::PrefixStore>(prefix, store)));
          },
      .check_interrupt = std::move(check_interrupt)};
}

pjrt::KeyValueStore key_values_at(const c10::intrusive_ptr<c10d::Store>& store) {
  return {
      .put = [store](const std::string& key, const std::string& value) { store->set(key, value); },
      .find =
          [store](const std::string& key) {
            return store->check({key}) ? std::optional(store->get_to_str(key)) : std::nullopt;
          }};
}

}  // namespace torch_pjrt::distributed
