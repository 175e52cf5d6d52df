#pragma once

namespace torch_pjrt::hlo {

// What the compiler of a function accepts, and what it needs. Lowerings ask this, not the plugin.
struct Target {
  // Plain StableHLO for any compiler, as in an export.
  static Target for_export() { return {.portable = true}; }

  // The function may call the tuned kernels of csrc/cpu.
  bool cpu_kernels = false;
  // XLA's CPU backend will compile it, so it needs the guards of hlo/guards.h.
  bool is_xla_cpu = false;
  // It must have no CHLO, and no call into this library.
  bool portable = false;
};

}  // namespace torch_pjrt::hlo
