#include "interpret/parallel.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <torch/csrc/autograd/graph_task.h>

#include "cpu/aten.h"

namespace torch_pjrt::interpret {

// at::parallel_for is inline, and is serial in a library that is not linked with PyTorch's own
// OpenMP. An iterator's loop is compiled into PyTorch, so this iterates over a byte for each task.
void in_parallel(int64_t count, c10::function_ref<void(int64_t)> work) {
  if (count == 1) return work(0);
  const at::Tensor tasks = at::empty({count}, at::kByte);
  const auto* const first = static_cast<const char*>(tasks.const_data_ptr());
  const auto loop = [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*rows*/) {
    for (int64_t i = 0; i < size; ++i) work(data[0] - first + i);
  };
  at::TensorIterator::borrowing_nullary_op(tasks).for_each(loop, /*grain_size=*/1);
}

const cpu::ThreadPool& aten_threads() {
  class AtenThreads final : public cpu::ThreadPool {
    int64_t size() const override { return at::get_num_threads(); }
    void run(int64_t count, const std::function<void(int64_t)>& work) const override {
      in_parallel(count, work);
    }
  };
  static const AtenThreads& threads = *new AtenThreads();
  return threads;
}

void release_threads_of_autograd() {
  if (torch::autograd::get_current_graph_task_id() >= 0) cpu::release_openmp_threads();
}

}  // namespace torch_pjrt::interpret
