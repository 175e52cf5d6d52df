#include "ops/common.h"
#include "ops/table.h"

namespace torch_pjrt::ops {
namespace {

// The values of at::Reduction.
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;

// The targets of a classification, with a class axis of size one.
struct Labels {
  Labels(Call& call, const Type& scores) : axis(scores.rank() == 1 ? 0 : 1) {
    Dims dims = scores.dims;
    dims[axis] = 1;
    const Op target = reshape(call.tensor("target", DType::kI64), dims);
    counted = ne(target, call.tensor("ignore_index"));
    classes = call.checked_indices(select(counted, target, 0), scores.dims[axis]);
    const DType dtype = math_type_of(scores.dtype);
    weights = call.has("weight")
                  ? select(counted, gather(call.tensor("weight", dtype), coordinates({classes})), 0)
                  : convert(counted, dtype);
  }

  int64_t axis;
  Op counted;
  Op classes;
  Op weights;
};

Results nll_loss(Call& call) {
  const Op scores = call.widened("self");
  const Labels labels(call, scores.type());
  const Op chosen = gather(scores, coordinates_along(labels.classes, labels.axis));
  const Op losses = select(labels.counted, -chosen * labels.weights, 0);
  const int64_t reduction = call.integer("reduction");
  if (reduction == kNone && scores.rank() > 1) {
    return {losses, call.builder().real(0, scores.dtype())};
  }
  const Dims all = range(0, scores.rank());
  const Op total_weight = sum_of(labels.weights, all);
  const Op sum = sum_of(losses, all);
  return {reduction == kMean ? sum / total_weight : sum, total_weight};
}

Op nll_loss_backward(Call& call) {
  const Type& scores = call.type_of("self");
  const Labels labels(call, scores);
  Op grad = call.widened("grad_output");
  grad = reshape(grad, grad.numel() == 1 ? Dims{} : labels.classes.dims());
  if (call.integer("reduction") == kMean) grad = grad / call.widened("total_weight");
  const Op is_target = eq(positions(call.builder(), scores.dims, labels.axis, DType::kI32),
                          convert(select(labels.counted, labels.classes, -1), DType::kI32));
  return select(is_target, -grad * labels.weights, 0);
}

Op reduced(const Call& call, Op losses) {
  const int64_t reduction = call.integer("reduction");
  if (reduction == kNone) return losses;
  const Dims all = range(0, losses.rank());
  return reduction == kMean ? mean_of(losses, all) : sum_of(losses, all);
}

Op mse_loss(Call& call) {
  const Op error = promoted(call, "self") - promoted(call, "target");
  return reduced(call, error * error);
}

Op mse_loss_backward(Call& call) {
  const auto count = static_cast<double>(call.type_of("self").numel());
  const double factor = call.integer("reduction") == kMean ? 2 / count : 2;
  return factor * (promoted(call, "self") - promoted(call, "target")) *
         promoted(call, "grad_output");
}

}  // namespace

void add_losses(Table& table) {
  table.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  table.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
  table.add("mse_loss", mse_loss);
  table.add("mse_loss_backward", mse_loss_backward);
}

}  // namespace torch_pjrt::ops
