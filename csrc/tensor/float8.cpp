#include "tensor/float8.h"

#include <ATen/ATen.h>

#include <cmath>

namespace torch_pjrt::tensor {
namespace {

// The float32 that each byte stands for.
at::Tensor values_of_bytes(c10::ScalarType dtype) {
  return at::arange(256, at::dtype(at::kByte).device(at::kCPU)).view(dtype).to(at::kFloat);
}

}  // namespace

at::Tensor retyped(const at::Tensor& tensor, c10::ScalarType dtype) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()), tensor.key_set(), c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return view;
}

at::Tensor decode_float8(const at::Tensor& tensor) {
  return values_of_bytes(tensor.scalar_type())
      .to(tensor.device())
      .take(retyped(tensor, at::kByte).to(at::kLong));
}

// Between two neighbouring landmarks every number gives one byte. So the CPU converts each landmark
// and a number in each gap, and the device looks up where a value falls.
at::Tensor float8_bytes_for(const at::Tensor& values, c10::ScalarType dtype) {
  const at::Tensor all = values_of_bytes(dtype).to(at::kDouble);
  at::Tensor steps = std::get<0>(at::_unique(all.masked_select(all.isfinite() & (all > 0))));
  // Rounding also turns at zero's neighbour, and at the step that would follow the largest.
  const at::Tensor beyond = 2 * steps.slice(0, -1) - steps.slice(0, -2, -1);
  steps = at::cat({at::zeros_like(beyond), steps, beyond});
  const at::Tensor halfway = (steps.slice(0, 1) + steps.slice(0, 0, -1)) / 2;
  const at::Tensor landmarks = std::get<0>(
      at::_unique(at::cat({steps, halfway, at::full_like(beyond, HUGE_VAL)}).to(at::kFloat)));
  at::Tensor samples = at::stack({landmarks, landmarks.nextafter(landmarks[-1])}, 1).flatten();
  samples.select(0, -1).fill_(NAN);
  const at::Tensor bytes =
      at::cat({samples, -samples}).to(dtype).view(at::kByte).to(values.device());
  const at::Tensor x = values.to(at::kFloat).contiguous();
  const at::Tensor edges = landmarks.to(values.device());
  const at::Tensor place =
      at::bucketize(x.abs(), edges) + at::bucketize(x.abs(), edges, false, true) - 1;
  return bytes.take(place.masked_fill(x.isnan(), samples.numel() - 1) +
                    x.signbit() * samples.numel());
}

}  // namespace torch_pjrt::tensor
