#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace torch_pjrt::hlo {

class Op;

// Of float32 products on an accelerator. On a GPU both of the lower ones are TF32.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

// What the compiler of a function accepts, and what it needs. Lowerings ask this, not the plugin.
struct Target {
  void forbid_custom_calls() {
    cpu_kernels = polls_for_interrupts = false;
    passes_cudnn_check = nullptr;
  }

  // The function may call the tuned kernels of csrc/cpu.
  bool cpu_kernels = false;
  // A loop may call ir::kInterruptFunction.
  bool polls_for_interrupts = false;
  // The CPU has Intel's matrix instructions.
  bool has_amx = false;
  // XLA's CPU backend will compile it, so it needs the guards of hlo/guards.h.
  bool is_xla_cpu = false;
  // Its products take half types as they are, and its launches and transfers are dear.
  bool is_accelerator = false;
  // Whatever a lowering asks for in float64 is written as float32.
  bool narrows_doubles = false;
  // Set where there is cuDNN. It runs a function that gives one bool, and is false if that fails.
  std::function<bool(const std::string& stablehlo)> passes_cudnn_check;
  // How many devices XLA's partitioner divides it among, or zero. Axes must then be kept apart, as
  // merging two gathers the inner one. The tuned kernels take only shards, if it
  // `has_shard_kernels`.
  int64_t partitions = 0;
  bool has_shard_kernels = false;
  // How many devices run a kernel at the same time, and so share the threads.
  int64_t kernel_sharers = 1;
  // It must have no CHLO, and no call into this library.
  bool portable = false;
  // For a portable target: what is written in the place of CHLO's ops.
  Op (*expand_chlo)(std::string_view name, const std::vector<Op>& operands) = nullptr;
  std::vector<Op> (*expand_top_k)(Op x, int64_t k) = nullptr;
};

}  // namespace torch_pjrt::hlo
