// Tuned CPU kernels that programs call through the FFI, where XLA's own code is slow. Each has a
// plain lowering too, which other plugins use.
#pragma once

#include "pjrt/client.h"

namespace torch_pjrt::kernels {

void register_adam(const pjrt::Client& client);
void register_attention(const pjrt::Client& client);
void register_convolution(const pjrt::Client& client);
void register_grouped_convolution(const pjrt::Client& client);
void register_normalization(const pjrt::Client& client);
void register_pooling(const pjrt::Client& client);
void register_product(const pjrt::Client& client);
void register_reduction(const pjrt::Client& client);
void register_scan(const pjrt::Client& client);
void register_softmax(const pjrt::Client& client);
void register_thin_product(const pjrt::Client& client);

inline void register_kernels(const pjrt::Client& client) {
  register_adam(client);
  register_attention(client);
  register_convolution(client);
  register_grouped_convolution(client);
  register_normalization(client);
  register_pooling(client);
  register_product(client);
  register_reduction(client);
  register_scan(client);
  register_softmax(client);
  register_thin_product(client);
}

}  // namespace torch_pjrt::kernels
