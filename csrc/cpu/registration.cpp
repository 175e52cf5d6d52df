#include "cpu/registration.h"

#include <vector>

#include "cpu/kernels.h"
#include "pjrt/ffi.h"

namespace torch_pjrt::cpu {
namespace {

class XlaThreads final : public ThreadPool {
 public:
  XlaThreads(const pjrt::FfiCall& call, int64_t sharers) : call_(call), sharers_(sharers) {}

  int64_t size() const override { return std::max<int64_t>(1, call_.thread_count() / sharers_); }
  void run(int64_t count, const std::function<void(int64_t)>& work) const override {
    call_.in_parallel(count, work);
  }

 private:
  const pjrt::FfiCall& call_;
  int64_t sharers_;
};

template <const Kernel& kKernel>
void run_from_ffi(const pjrt::FfiCall& call) {
  const size_t operands = call.operand_count();
  const size_t count = operands + call.result_count();
  std::vector<Array> arrays(count);
  for (size_t i = 0; i < count; ++i) {
    const pjrt::FfiArray array = i < operands ? call.operand(i) : call.result(i - operands);
    arrays[i] = {array.data, array.dtype, array.dims};
  }
  // Kernel::lower has put first how many devices share the threads, and the operands' shapes.
  std::span<const int64_t> config = call.config().subspan(1);
  for (Array& operand : std::span(arrays).first(operands)) {
    operand.dims = config.subspan(1, config[0]);
    config = config.subspan(1 + config[0]);
  }
  const std::span all(arrays);
  kKernel({all.first(operands), all.subspan(operands), config, XlaThreads(call, call.config()[0])});
}

template <const Kernel&... kKernels>
void register_each(const pjrt::Client& client) {
  (pjrt::register_ffi_function<run_from_ffi<kKernels>>(client, kKernels.name), ...);
}

}  // namespace

void register_kernels(const pjrt::Client& client) {
  register_each<kAdam, kAddRows, kAtenMatmul, kAttention, kAttentionBackward, kColumnSums,
                kConcatenate, kConvolution, kConvolutionInputGradient, kConvolutionWeightGradient,
                kDepthwiseConvolution, kDepthwiseConvolutionInputGradient,
                kDepthwiseConvolutionWeightGradient, kGradientSums, kGroupedConvolution,
                kGroupedConvolutionInputGradient, kGroupedConvolutionWeightGradient, kLayerNorm,
                kLayerNormBackward, kMatmul, kMaxPool, kMaximum, kMoments, kRecur, kRecurBackward,
                kResample, kScan, kSoftmax, kSoftmaxBackward, kSort, kSum, kThinAttention,
                kTranspose, kUnpool>(client);
}

}  // namespace torch_pjrt::cpu
