// Host functions that a program calls through XLA's foreign function interface.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "pjrt/client.h"

namespace torch_pjrt::pjrt {

struct FfiFrame;

struct HostArray {
  void* data;
  std::span<const int64_t> dims;
};

// One call's buffers, and the integers that hlo::custom_call was given.
class HostCall {
 public:
  explicit HostCall(const FfiFrame& frame) : frame_(&frame) {}

  size_t operand_count() const;
  HostArray operand(size_t index) const;
  HostArray result(size_t index) const;
  std::span<const int64_t> config() const;

  int64_t thread_count() const;
  // Calls `work` with each number below `count`, on this thread and any of XLA's that are free.
  void in_parallel(int64_t count, const std::function<void(int64_t)>& work) const;

 private:
  const FfiFrame* frame_;
};

// An exception from the function fails the program with its message.
using HostFunction = void (*)(const HostCall&);
using FfiHandler = void* (*)(FfiFrame*);

bool has_host_functions(const Client& client);

void* run_host_function(FfiFrame* frame, HostFunction function) noexcept;
void register_handler(const Client& client, std::string_view name, FfiHandler handler);

// Must precede the compilation of any program that calls `name`.
template <HostFunction kFunction>
void register_host_function(const Client& client, std::string_view name) {
  register_handler(client, name,
                   [](FfiFrame* frame) { return run_host_function(frame, kFunction); });
}

}  // namespace torch_pjrt::pjrt
