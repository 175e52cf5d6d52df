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

Op binary_cross_entropy(Call& call) {
  const Op x = call.widened("self");
  const Op target = reshape(call.widened("target"), x.dims());
  call.raise_later(~((x >= 0) & (x <= 1)), "all elements of input should be between 0 and 1");
  call.raise_later(~((target >= 0) & (target <= 1)),
                   "all elements of target should be between 0 and 1");
  const Op losses = (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100);
  return reduced(call, call.has("weight") ? losses * call.tensor("weight", x.dtype()) : losses);
}

// [sample, class], whatever the rank of "self".
Op score_rows(Call& call) {
  const Op x = at_least_1d(call.widened("self"));
  return reshape(x, {x.rank() == 1 ? 1 : x.dim(0), x.dim(-1)});
}

// What each sample's sum over classes is multiplied by on the way back.
Op sample_gradients(Call& call, Op scores) {
  const Op grad = with_last_axis(flatten(call.widened("grad_output")));
  return grad /
         static_cast<double>(call.integer("reduction") == kMean ? scores.numel() : scores.dim(1));
}

template <bool kBackward>
Op multi_margin_loss(Call& call) {
  const Op scores = score_rows(call);
  const Op target =
      with_last_axis(call.checked_indices(flatten(call.tensor("target")), scores.dim(1)));
  const Op is_target = eq(positions(call.builder(), scores.dims(), 1), target);
  const Op shortfall =
      call.tensor("margin", scores.dtype()) - gather(scores, coordinates_along(target, 1)) + scores;
  const bool squared = call.number("p") == 2;
  const auto counted = [&](Op terms) {
    if (call.has("weight"))
      terms = terms * gather(flatten(call.widened("weight")), with_last_axis(target));
    return select((shortfall > 0) & ~is_target, terms, 0);
  };
  if (!kBackward)
    return reduced(call, mean_of(counted(squared ? shortfall * shortfall : shortfall), {1}));
  const Op slopes = counted(squared ? 2 * shortfall : full(call.builder(), scores.type(), 1));
  return select(is_target, -with_last_axis(sum_of(slopes, {1})), slopes) *
         sample_gradients(call, scores);
}

// A sample's labels end at its first negative one.
template <bool kBackward>
Results multilabel_margin_loss(Call& call) {
  const Op scores = score_rows(call);
  const Op target = reshape(call.tensor("target"), scores.dims());
  call.raise_later(target < -1, "expected labels of at least -1");
  const Op is_label = eq(running_sum(convert(target < 0, DType::kI64), 1), 0);
  const Op places =
      coordinates_along(call.checked_indices(select(is_label, target, 0), scores.dim(1)), 1);
  const auto by_class = [&](Op per_label) {
    return scatter(full(call.builder(), scores.type(), 0), places, per_label, std::plus<>());
  };
  const Op is_target = by_class(convert(is_label, scores.dtype())) > 0;
  // [sample, label, class]
  const Op shortfall = 1 - with_last_axis(gather(scores, places)) + keep_axes(scores, {1});
  const Op counts = (shortfall > 0) & with_last_axis(is_label) & ~keep_axes(is_target, {1});
  if (!kBackward) {
    const Op sums = sum_of(select(counts, shortfall, 0), {1, 2});
    return {reduced(call, sums / static_cast<double>(scores.dim(1))), is_target};
  }
  const Op slopes = convert(counts, scores.dtype());
  return (sum_of(slopes, {1}) - by_class(sum_of(slopes, {2}))) * sample_gradients(call, scores);
}

}  // namespace

void add_losses(Table& table) {
  table.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  table.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
  table.add("multi_margin_loss", multi_margin_loss<false>, {.static_scalars = {"p"}});
  table.add("multi_margin_loss_backward", multi_margin_loss<true>, {.static_scalars = {"p"}});
  table.add("multilabel_margin_loss_forward", multilabel_margin_loss<false>);
  table.add("multilabel_margin_loss_backward", multilabel_margin_loss<true>, {.reads_all = true});
  table.add("binary_cross_entropy", binary_cross_entropy);
  table.add("mse_loss", mse_loss);
  table.add("mse_loss_backward", mse_loss_backward);
}

}  // namespace torch_pjrt::ops
