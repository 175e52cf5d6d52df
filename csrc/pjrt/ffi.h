// Our own functions that a program calls through XLA's foreign function interface.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "pjrt/client.h"

namespace torch_pjrt::pjrt {

struct FfiFrame;

struct FfiArray {
  void* data;
  DType dtype;
  std::span<const int64_t> dims;
};

// One call's buffers, and the integers that hlo::custom_call was given.
class FfiCall {
 public:
  explicit FfiCall(const FfiFrame& frame) : frame_(&frame) {}

  size_t operand_count() const;
  size_t result_count() const;
  FfiArray operand(size_t index) const;
  FfiArray result(size_t index) const;
  std::span<const int64_t> config() const;

  // On CUDA, where an array's data are on the device. The write is queued on the program's stream.
  void set_on_gpu(const FfiArray& flag, bool value) const;

  int64_t thread_count() const;
  // Calls `work` with each number below `count`, on this thread and any of XLA's that are free.
  void in_parallel(int64_t count, const std::function<void(int64_t)>& work) const;

 private:
  const FfiFrame* frame_;
};

// An exception from the function fails the program with its message.
using FfiFunction = void (*)(const FfiCall&);
using FfiHandler = void* (*)(FfiFrame*);

bool has_ffi(const Client& client);

// Is told why a function failed, before XLA frees the program's buffers.
inline std::atomic<void (*)(const char* reason)> on_ffi_failure = nullptr;

void* run_ffi_function(FfiFrame* frame, FfiFunction function) noexcept;
void register_handler(const Client& client, std::string_view name, FfiHandler handler);

// Must precede the compilation of any program that calls `name`.
template <FfiFunction kFunction>
void register_ffi_function(const Client& client, std::string_view name) {
  register_handler(client, name,
                   [](FfiFrame* frame) { return run_ffi_function(frame, kFunction); });
}

}  // namespace torch_pjrt::pjrt
