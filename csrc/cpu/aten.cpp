#include "cpu/aten.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <dlfcn.h>

namespace torch_pjrt::cpu {
namespace {

void hold_to_one_thread() {
  thread_local bool held = false;
  if (std::exchange(held, true)) return;
  at::get_num_threads();  // Its first call on a thread would undo the rest.
  for (const char* name : {"omp_set_num_threads", "MKL_Set_Num_Threads_Local"}) {
    if (void* set = dlsym(RTLD_DEFAULT, name)) reinterpret_cast<void (*)(int)>(set)(1);
  }
}

}  // namespace

at::Tensor float_tensor(const Array& array) {
  return at::from_blob(array.data, {array.dims.data(), array.dims.size()}, at::kFloat);
}

at::Tensor part_of(const at::Tensor& whole, int64_t axis, int64_t part, int64_t parts) {
  const int64_t size = whole.size(axis);
  return parts == 1 ? whole : whole.slice(axis, size * part / parts, size * (part + 1) / parts);
}

void for_each_part(const KernelCall& call, int64_t parts, c10::function_ref<void(int64_t)> work) {
  call.threads.run(parts, [work](int64_t part) {
    hold_to_one_thread();
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    work(part);
  });
}

}  // namespace torch_pjrt::cpu
