#include "cpu/aten.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <map>

namespace torch_pjrt::cpu {
namespace {

const auto kSetOpenMp = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
// It returns the earlier number.
const auto kSetMkl =
    reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));

}  // namespace

OneThread::OneThread() : openmp_(at::get_num_threads()) {
  if (kSetOpenMp != nullptr) kSetOpenMp(1);
  if (kSetMkl != nullptr) mkl_ = kSetMkl(1);
}

OneThread::~OneThread() {
  if (kSetOpenMp != nullptr) kSetOpenMp(openmp_);
  if (kSetMkl != nullptr) kSetMkl(mkl_);
}

void release_openmp_threads() {
  constexpr int kSoftly = 1;
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause != nullptr) pause(kSoftly);
}

at::Tensor tensor_of(const Array& array) {
  static const std::map<DType, at::ScalarType> types = {{DType::kF32, at::kFloat},
                                                        {DType::kBF16, at::kBFloat16},
                                                        {DType::kI8, at::kChar},
                                                        {DType::kI32, at::kInt}};
  return at::from_blob(array.data, {array.dims.data(), array.dims.size()}, types.at(array.dtype));
}

at::Tensor part_of(const at::Tensor& whole, int64_t axis, int64_t part, int64_t parts) {
  const int64_t size = whole.size(axis);
  return parts == 1 ? whole : whole.slice(axis, size * part / parts, size * (part + 1) / parts);
}

void for_each_part(const KernelCall& call, int64_t parts, c10::function_ref<void(int64_t)> work) {
  call.threads.run(parts, [work](int64_t part) {
    const OneThread alone;
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    work(part);
  });
}

}  // namespace torch_pjrt::cpu
