// c10d's store, as the transport and the plugin need it.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "distributed/backend.h"
#include "distributed/gloo_wire.h"

namespace torch_pjrt::distributed {

transport::Rendezvous rendezvous_at(const c10::intrusive_ptr<c10d::Store>& store,
                                    GlooFactory make_gloo, std::function<void()> check_interrupt) {
  return {
      .put = [store](const std::string& key, const std::string& value) { store->set(key, value); },
      .get =
          [store](const std::string& key) {
            return store->check({key}) ? store->get_to_str(key) : "";
          },
      .connect_wire =
          [store, make_gloo = std::move(make_gloo)](const std::string& prefix, int64_t rank,
                                                    int64_t size, const std::string& interface) {
            return wire_over(make_gloo(c10::make_intrusive<c10d::PrefixStore>(prefix, store), rank,
                                       size, interface));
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
