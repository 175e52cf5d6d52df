// A backward pass runs on autograd's threads. Its ops count as those of the thread that ran the
// forward pass, so that a step stays one program and its errors reach that thread.
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>
#include <mutex>

#include "base/process.h"
#include "trace/user_thread.h"

namespace torch_pjrt::tensor {
namespace {

using trace::UserThread;
using trace::UserThreadPtr;

// The threads that have used the device, by the number that autograd notes in each node.
class ForwardThreads {
 public:
  void add_this_one() {
    std::scoped_lock lock(mutex_);
    std::erase_if(by_id_, [](const auto& entry) { return entry.second->has_ended.load(); });
    by_id_[at::RecordFunction::currentThreadId()] = UserThread::own();
  }

  UserThreadPtr find(uint64_t id) {
    std::scoped_lock lock(mutex_);
    const auto found = by_id_.find(id);
    return found != by_id_.end() && !found->second->has_ended ? found->second : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, UserThreadPtr> by_id_;
};

const NoDestructor<ForwardThreads> kForwardThreads;

const UserThreadPtr& owner_of_backward_pass(int task) {
  constexpr size_t kRememberedTasks = 64;
  thread_local std::map<int, UserThreadPtr> owners;
  if (const auto found = owners.find(task); found != owners.end()) return found->second;
  const auto node = torch::autograd::get_current_node();
  UserThreadPtr owner = node ? kForwardThreads->find(node->thread_id()) : nullptr;
  // A checkpoint's forward pass ran here, inside the latest task.
  if (!owner) owner = owners.empty() ? UserThread::own() : owners.rbegin()->second;
  if (owners.size() == kRememberedTasks) owners.erase(owners.begin());
  return owners[task] = std::move(owner);
}

const UserThreadPtr& find_user_thread() {
  const int task = torch::autograd::get_current_graph_task_id();
  if (task >= 0) return owner_of_backward_pass(task);
  thread_local bool is_known = false;
  if (!std::exchange(is_known, true) && !is_forked_child()) kForwardThreads->add_this_one();
  return UserThread::own();
}

[[maybe_unused]] const bool kFinderIsSet = (UserThread::set_finder(find_user_thread), true);

}  // namespace
}  // namespace torch_pjrt::tensor
