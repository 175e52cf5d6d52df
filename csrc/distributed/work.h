#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>

namespace torch_pjrt::distributed {

// A recorded collective is as good as done: whatever uses its tensors is ordered after it.
c10::intrusive_ptr<c10d::Work> finished_work(c10d::OpType type, std::vector<at::Tensor> results);

// A receive is recorded when it is waited for. Were it recorded when it is posted, a cut before
// this rank's own send would leave both ranks waiting. `receive` returns the sender, and
// `is_due` says whether it would not have to wait.
c10::intrusive_ptr<c10d::Work> receiving_work(std::vector<at::Tensor> results,
                                              std::function<int64_t()> receive,
                                              std::function<bool()> is_due);

}  // namespace torch_pjrt::distributed
