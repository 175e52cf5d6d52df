#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/wire.h"

namespace torch_pjrt::distributed {

std::shared_ptr<transport::Wire> wire_over(c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace torch_pjrt::distributed
