// cuDNN's fused attention, through XLA's custom calls. Their form is no stable interface, and what
// cuDNN accepts depends on the GPU. So it is used only where it has passed a check on the device.
#include <cmath>
#include <iomanip>

#include "base/text.h"
#include "ops/attention_forms.h"
#include "ops/common.h"

namespace torch_pjrt::ops {
namespace {

// The axes that one of attention's products sums over. Its batch axes are the first two.
struct Contraction {
  const char* name;
  int left;
  int right;
};

std::string cudnn_config(const Attention& attention, const std::vector<Contraction>& products) {
  const Dims scores = replaced(attention.query.dims(), kFeature, {attention.key.dim(kPosition)});
  const std::string numbers = join(products, ", ", [](const Contraction& each) {
    return str_cat('"', each.name, R"(_dot_dimension_numbers": {"lhs_contracting_dimensions": [)",
                   each.left, R"(], "rhs_contracting_dimensions": [)", each.right,
                   R"(], "lhs_batch_dimensions": [0, 1], "rhs_batch_dimensions": [0, 1]})");
  });
  return str_cat(
      R"({"cudnn_fmha_backend_config": {"algorithm": {"algo_id": 0, "math_type": "TENSOR_OP_MATH", )",
      R"("tuning_knobs": {"17": 1, "24": 0}, "is_cudnn_frontend": true, "workspace_size": 0}, )",
      R"("is_flash_attention": true, "max_seg_per_batch": 1, "fmha_scale": )",
      std::setprecision(17), attention.scale, R"(, "mask_type": ")",
      attention.is_causal ? "CAUSAL" : "NO_MASK",
      R"(", "intermediate_tensor_shape": {"element_type": ")",
      attention.query.dtype() == DType::kBF16 ? "BF16" : "F16", R"(", "dimensions": [)",
      join(scores), R"(], "layout": {"minor_to_major": [3, 2, 1, 0]}}, )", numbers, "}}");
}

// XLA sets its size.
Type cudnn_workspace() { return {DType::kU8, {0}}; }

// A mask as cuDNN can take it. It would give NaN for a row whose scores are all infinite or huge.
class Bias {
 public:
  explicit Bias(const Attention& attention) {
    // It leaves nothing of a score in float32. A float16 mask has no such number but infinity.
    constexpr double kSwamping = -(1 << 24);
    constexpr double kLow = -1024;
    const double lowest = attention.mask.dtype() == DType::kF16 ? -65504 : 2 * kSwamping;
    const Dims scores = {1, 1, attention.query.dim(kPosition), attention.key.dim(kPosition)};
    const Op mask =
        convert(broadcast_to(attention.mask, hlo::broadcast_dims(attention.mask.dims(), scores)),
                DType::kF32);
    const Op largest = keep_axes(max_of(mask, {3}), {3});
    is_empty_ = eq(largest, -HUGE_VAL);
    is_swamped_ = largest <= kSwamping;
    const Op level = select(eq(mask, largest), full(mask.builder(), mask.type(), 0), lowest);
    // A row that is low throughout is raised, so that its keys stay apart from the excluded ones.
    const Op raised = mask - select(largest < kLow, largest, 0);
    array_ = convert(select(is_swamped_, level, maximum(raised, lowest)), attention.mask.dtype());
  }

  Op array() const { return array_; }
  // A swamped row weighs its least masked keys alike, whatever its query.
  Op for_query(Op query) const { return select(is_swamped_, 0, query); }
  // A row with no key gives zeros, and takes no gradient.
  Op for_output(Op output) const { return select(is_empty_, 0, output); }

 private:
  Op array_;
  Op is_empty_;
  Op is_swamped_;
};

// A function that runs both forms on random numbers, for few samples, and says whether they agree.
std::string comparison_with_loop(const Attention& like) {
  constexpr double kTolerance = 0.03;
  hlo::Builder builder(like.query.builder().target);
  int64_t seed = 0;
  const auto sample = [&](Op shaped) {
    Dims dims = shaped.dims();
    if (dims.size() == 4) dims[0] = std::min<int64_t>(dims[0], like.mask ? 2 : 1);
    const Op unit = uniform_at(builder.integer(++seed << 40, DType::kU64),
                               positions(builder, {product(dims)}, 0, DType::kU64));
    // With this spread the softmax is neither flat nor all on one key.
    return convert(reshape(unit * 4 - 2, dims), shaped.dtype());
  };
  const auto with_holes = [](Op mask) { return select(mask < -1, -HUGE_VAL, mask); };
  const Attention attention{sample(like.query), sample(like.key),
                            sample(like.value), like.mask ? with_holes(sample(like.mask)) : Op(),
                            like.scale,         like.is_causal};
  Ops expected = attend_in_blocks(attention);
  Ops found = attend_by_cudnn(attention);
  const Attended attended{expected[0], reshape(expected[1], found[1].dims()), sample(like.query)};
  for (Op gradient : gradients_in_blocks(attention, attended)) expected.push_back(gradient);
  for (Op gradient : gradients_by_cudnn(attention, attended)) found.push_back(gradient);
  Op differs = builder.integer(0, DType::kBool);
  for (size_t i = 0; i < expected.size(); ++i) {
    const Op right = flatten(convert(expected[i], DType::kF32));
    const Op error = abs(flatten(convert(found[i], DType::kF32)) - right);
    differs = differs | any_of(~(error <= kTolerance * reduce_max(abs(right), {0})));
  }
  return builder.finish({~differs});
}

}  // namespace

bool suits_cudnn(const Attention& attention) {
  const auto& passes = attention.query.builder().target.passes_cudnn_check;
  const int64_t features = attention.query.dim(kFeature);
  const int64_t queries = attention.query.dim(kPosition);
  // Shorter sequences gain little, and would each cost a check.
  constexpr int64_t kFewestQueries = 64;
  const bool takes_mask = !attention.mask || (attention.mask.dtype() == attention.query.dtype() &&
                                              !attention.is_causal && queries % 2 == 0 &&
                                              attention.key.dim(kPosition) % 2 == 0);
  return passes && is_half(attention.query.dtype()) && takes_mask && !attention.random_key &&
         features % 8 == 0 && features <= 256 && attention.value.dim(kFeature) == features &&
         queries >= kFewestQueries && passes(comparison_with_loop(attention));
}

Ops attend_by_cudnn(const Attention& attention) {
  const Op query = attention.query;
  const auto call = [&](const char* name, const Ops& operands) {
    return hlo::custom_call_with_text(
        name, operands,
        {query.type(), {DType::kF32, pick(query.dims(), range(0, kFeature))}, cudnn_workspace()},
        cudnn_config(attention, {{"bmm1", 3, 3}, {"bmm2", 3, 2}}));
  };
  if (!attention.mask) {
    const Ops results = call("__cudnn$fmhaSoftmax", {query, attention.key, attention.value});
    return {results[0], results[1]};
  }
  const Bias bias(attention);
  const Ops results = call("__cudnn$fmhaScaleBiasSoftmax",
                           {bias.for_query(query), attention.key, attention.value, bias.array()});
  return {bias.for_output(results[0]), results[1]};
}

Ops gradients_by_cudnn(const Attention& attention, const Attended& attended) {
  const auto call = [&](const char* name, const Ops& operands) {
    Ops results = hlo::custom_call_with_text(
        name, operands,
        {attention.query.type(), attention.key.type(), attention.value.type(), cudnn_workspace()},
        cudnn_config(attention, {{"bmm1_grad_gemm1", 2, 2},
                                 {"bmm1_grad_gemm2", 3, 2},
                                 {"bmm2_grad_gemm1", 2, 2},
                                 {"bmm2_grad_gemm2", 3, 3}}));
    results.pop_back();
    return results;
  };
  if (!attention.mask) {
    return call("__cudnn$fmhaSoftmaxBackward", {attention.query, attention.key, attention.value,
                                                attended.logsumexp, attended.grad, attended.out});
  }
  const Bias bias(attention);
  return call("__cudnn$fmhaScaleBiasSoftmaxBackward",
              {bias.for_query(attention.query), attention.key, attention.value, attended.logsumexp,
               bias.for_output(attended.grad), bias.array(), attended.out});
}

}  // namespace torch_pjrt::ops
