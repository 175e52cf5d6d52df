#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace torch_pjrt::hlo {

class Op;

// What the compiler of a function accepts, and what it needs. Lowerings ask this, not the plugin.
struct Target {
  // The function may call the tuned kernels of csrc/cpu.
  bool cpu_kernels = false;
  // The CPU has Intel's matrix instructions.
  bool has_amx = false;
  // XLA's CPU backend will compile it, so it needs the guards of hlo/guards.h.
  bool is_xla_cpu = false;
  // It must have no CHLO, and no call into this library.
  bool portable = false;
  // For a portable target: what is written in the place of CHLO's ops.
  Op (*expand_chlo)(std::string_view name, const std::vector<Op>& operands) = nullptr;
  std::vector<Op> (*expand_top_k)(Op x, int64_t k) = nullptr;
};

}  // namespace torch_pjrt::hlo
