#pragma once

#include <stdexcept>

namespace torch_pjrt::pjrt {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace torch_pjrt::pjrt
