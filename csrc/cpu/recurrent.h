#pragma once

#include <cstdint>
#include <string_view>

namespace torch_pjrt::cpu {

// The configuration of the recurrent kernels.
enum CellKind : uint8_t { kLstm, kGru, kTanhCell, kReluCell };

inline CellKind cell_named(std::string_view name) {
  if (name == "lstm") return kLstm;
  if (name == "gru") return kGru;
  return name == "tanh" ? kTanhCell : kReluCell;
}

}  // namespace torch_pjrt::cpu
