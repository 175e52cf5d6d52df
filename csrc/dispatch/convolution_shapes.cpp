#include "dispatch/convolution_shapes.h"

#include <ATen/ATen.h>
#include <ATen/native/ConvUtils.h>

#include <algorithm>

#include "dispatch/cpu_run.h"
#include "tensor/tensor.h"

namespace torch_pjrt::dispatch {
namespace {

using ir::Geometry;

// A CPU tensor of which only the geometry may be read. The CPU runs a 1-d convolution as a 2-d one,
// on a contiguous input.
at::Tensor hollow_operand(const at::Tensor& tensor, bool is_input) {
  static double nothing = 0;
  const Geometry view = is_input && tensor.dim() == 3
                            ? Geometry::contiguous(tensor::geometry_of(tensor).type())
                            : tensor::geometry_of(tensor);
  const at::Tensor hollow = at::from_blob(&nothing, view.sizes, view.strides, tensor.scalar_type());
  return tensor.dim() == 3 ? hollow.unsqueeze(2) : hollow;
}

class ConvolutionCall {
 public:
  ConvolutionCall(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values) {
    for (size_t i = 0; i < values.size(); ++i) named_[schema.arguments()[i].name()] = values[i];
  }

  std::optional<CallShapes> shapes() const {
    const at::Tensor input = named_.at("input").toTensor();
    const at::Tensor weight = named_.at("weight").toTensor();
    CallShapes shapes;
    bool is_usual = input.is_floating_point() && input.dim() == weight.dim() && input.dim() >= 3 &&
                    input.dim() <= 5;
    for (const char* name : {"grad_output", "input", "weight", "bias"}) {
      const at::Tensor given = tensor(name);
      if (!given.defined()) continue;
      is_usual = is_usual && given.is_xla() && given.dtype() == input.dtype();
      shapes.arguments.push_back({});
      shapes.geometries.push_back(tensor::geometry_of(given));
    }
    if (!is_usual) return std::nullopt;
    const at::Tensor x = hollow_operand(input, true);
    const at::Tensor w = hollow_operand(weight, false);
    const at::MemoryFormat format = memory_format(x, w);
    const Dims output = output_sizes(x, w);
    if (std::ranges::min(output) <= 0) return std::nullopt;

    const auto result = [&](c10::IntArrayRef sizes) {
      const at::Tensor made = at::empty(sizes, x.options().device(at::kMeta), format);
      return tensor::geometry_of(input.dim() == 3 ? made.squeeze(2) : made);
    };
    const auto add = [&](bool is_wanted, const Geometry& geometry) {
      shapes.returns.push_back(is_wanted ? std::optional(shapes.geometries.size()) : std::nullopt);
      if (is_wanted) shapes.geometries.push_back(geometry);
    };
    if (!named_.contains("output_mask")) {
      add(true, result(output));
      return shapes;
    }
    if (tensor::geometry_of(tensor("grad_output")).sizes != result(output).sizes)
      return std::nullopt;
    const c10::List<bool> wanted = named_.at("output_mask").toBoolList();
    add(wanted[0], result(x.sizes()));
    add(wanted[1], result(w.sizes()));
    add(wanted[2], Geometry::contiguous({tensor::to_dtype(input.scalar_type()), {output[1]}}));
    return shapes;
  }

 private:
  at::Tensor tensor(const char* name) const {
    const auto found = named_.find(name);
    return found != named_.end() && found->second.isTensor() ? found->second.toTensor()
                                                             : at::Tensor();
  }

  // One for each axis of the convolution that the CPU runs. `neutral` is for the axis that it adds.
  Dims per_axis(const char* name, int64_t neutral) const {
    const int64_t rank = tensor("input").dim() - 2;
    Dims values = named_.at(name).toIntVector();
    if (values.size() == 1) values.resize(rank, values[0]);
    TORCH_CHECK(std::ssize(values) == rank && std::ranges::min(values) >= neutral);
    return rank == 1 ? joined({neutral}, values) : values;
  }

  // This also checks that the sizes agree.
  at::MemoryFormat memory_format(const at::Tensor& x, const at::Tensor& w) const {
    const at::Tensor bias = tensor("bias");
    const auto backend = at::native::select_conv_backend(
        x, w, bias.defined() ? std::optional(hollow_operand(bias, false)) : std::nullopt,
        c10::fromIntArrayRefSlow(per_axis("stride", 1)),
        c10::fromIntArrayRefSlow(per_axis("padding", 0)),
        c10::fromIntArrayRefSlow(per_axis("dilation", 1)), named_.at("transposed").toBool(),
        c10::fromIntArrayRefSlow(per_axis("output_padding", 0)), named_.at("groups").toInt(),
        std::nullopt);
    return at::native::_determine_backend_memory_format(x, w, backend);
  }

  Dims output_sizes(const at::Tensor& x, const at::Tensor& w) const {
    const Dims padding = per_axis("padding", 0);
    const Dims stride = per_axis("stride", 1);
    const Dims dilation = per_axis("dilation", 1);
    if (!named_.at("transposed").toBool())
      return at::native::conv_output_size(x.sizes(), w.sizes(), padding, stride, dilation);
    const Dims extra = per_axis("output_padding", 0);
    for (size_t i = 0; i < extra.size(); ++i)
      TORCH_CHECK(extra[i] < std::max(stride[i], dilation[i]));
    return at::native::conv_input_size(x.sizes(), w.sizes(), padding, extra, stride, dilation,
                                       named_.at("groups").toInt());
  }

  std::map<std::string, c10::IValue> named_;
};

}  // namespace

bool is_convolution(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  return name.overload_name.empty() &&
         (name.name == "aten::convolution" || name.name == "aten::_convolution" ||
          name.name == "aten::convolution_backward");
}

std::optional<CallShapes> convolution_shapes(const c10::OperatorHandle& op,
                                             c10::ArrayRef<c10::IValue> values) {
  const PlainDispatch plain;
  try {
    return ConvolutionCall(op.schema(), values).shapes();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

}  // namespace torch_pjrt::dispatch
