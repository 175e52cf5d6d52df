#include "hlo/partitioning.h"
#include "ops/factor.h"

namespace torch_pjrt::ops {
namespace {

// A product for the partitioner, with the axes apart that PyTorch has merged to make it one of
// matrices.
class UnmergedProduct {
 public:
  UnmergedProduct(const Factor& a, const Factor& b) : a_(a), b_(b) {
    std::vector<Dims> left = unmerged_sizes(a.matrices);
    std::vector<Dims> right = unmerged_sizes(b.matrices);
    const int64_t batches = a.matrices.rank() - 2;
    const auto agree = [&](int64_t in_left, int64_t in_right) {
      if (left[in_left].size() < right[in_right].size()) left[in_left] = right[in_right];
      right[in_right] = left[in_left];
    };
    for (int64_t axis = 0; axis < batches; ++axis) agree(axis, axis);
    agree(a.axis, b.axis);
    left_ = reshape(a.matrices, hlo::concatenated(left));
    right_ = reshape(b.matrices, hlo::concatenated(right));
    batch_ = hlo::parts_of(left, range(0, batches));
    left_summed_ = hlo::parts_of(left, {a.axis});
    right_summed_ = hlo::parts_of(right, {b.axis});
    for (int64_t axis : batch_) kept_.push_back({axis, axis});
    for (int64_t axis : other_axes(left_.rank(), joined(batch_, left_summed_)))
      kept_.push_back({axis, kAbsent});
    for (int64_t axis : other_axes(right_.rank(), joined(batch_, right_summed_)))
      kept_.push_back({kAbsent, axis});
  }

  Op write(bool may_round, Op bias) const {
    const hlo::Builder& builder = left_.builder();
    const bool may_use_kernel = builder.target.has_shard_kernels && !builder.is_in_manual_region &&
                                math_type_of(left_.dtype()) == DType::kF32 &&
                                left_.dtype() == right_.dtype() && left_.numel() != 0 &&
                                right_.numel() != 0;
    Op sums = may_use_kernel ? by_kernel_on_shards() : Op();
    // The partitioner adds up the padding of a summed axis that leaves a device no element.
    const bool is_short = a_.depth() < builder.target.partitions;
    const auto guarded = [&](Op factor, const Dims& summed) {
      return is_short ? kept_whole(factor, other_axes(factor.rank(), summed)) : factor;
    };
    if (!sums)
      sums = dot_general(guarded(left_, left_summed_), guarded(right_, right_summed_), left_summed_,
                         right_summed_, batch_, may_round && builder.target.is_accelerator);
    sums = reshape(sums, joined(a_.batch(), {a_.side(), b_.side()}));
    return bias ? sums + convert(bias, sums.dtype()) : sums;
  }

 private:
  static constexpr int64_t kAbsent = -1;
  // An axis of the product, by its numbers in the two factors.
  struct Axis {
    int64_t left;
    int64_t right;
  };

  int64_t size_of_axis(Axis axis) const {
    return axis.left != kAbsent ? left_.dim(axis.left) : right_.dim(axis.right);
  }

  // How to split the summed axes, and then the kept ones. Splitting what both factors have split
  // moves nothing; after that the result's planned splits come first. Absent if one is uneven.
  std::optional<std::vector<Sharding::Split>> choose_splits(const std::vector<Axis>& axes) const {
    const std::optional<Sharding> left = expected_sharding(left_);
    const std::optional<Sharding> right = expected_sharding(right_);
    if (!left || !right || !left->divides(left_.dims()) || !right->divides(right_.dims()))
      return std::nullopt;
    std::vector<Sharding::Split> splits(axes.size());
    const auto offer = [&](size_t axis, const Sharding& from, int64_t its_axis) {
      if (its_axis == kAbsent || !splits[axis].empty() ||
          size_of_axis(axes[axis]) % from.tiles(its_axis) != 0)
        return;
      splits[axis] = from.split(its_axis);
      if (!Sharding(splits).is_valid()) splits[axis].clear();
    };
    const size_t summed = left_summed_.size();
    for (size_t i = 0; i < summed; ++i) {
      if (left->split(axes[i].left) == right->split(axes[i].right)) offer(i, *left, axes[i].left);
    }
    Dims result_dims;
    for (Axis axis : kept_) result_dims.push_back(size_of_axis(axis));
    const std::optional<ShardedShape>& planned = left_.builder().planned_result;
    if (planned && product(planned->dims) == product(result_dims)) {
      if (const auto result = planned->sharding.reshaped(planned->dims, result_dims)) {
        for (size_t i = summed; i < axes.size(); ++i)
          offer(i, *result, static_cast<int64_t>(i - summed));
      }
    }
    for (size_t i = axes.size(); i-- > 0;) offer(i, *left, axes[i].left);
    for (size_t i = axes.size(); i-- > 0;) offer(i, *right, axes[i].right);
    return splits;
  }

  // Where a summed axis is split, each device's sums get an axis for it, which is added up outside.
  Op by_kernel_on_shards() const {
    std::vector<Axis> axes;
    for (size_t i = 0; i < left_summed_.size(); ++i)
      axes.push_back({left_summed_[i], right_summed_[i]});
    axes.insert(axes.end(), kept_.begin(), kept_.end());
    const auto splits = choose_splits(axes);
    if (!splits) return {};
    std::vector<Sharding::Split> left(left_.rank());
    std::vector<Sharding::Split> right(right_.rank());
    const Sharding of_sums(*splits);
    Dims dims;
    for (int64_t i = 0; i < std::ssize(axes); ++i) {
      if (axes[i].left != kAbsent) left[axes[i].left] = (*splits)[i];
      if (axes[i].right != kAbsent) right[axes[i].right] = (*splits)[i];
      dims.push_back(i < std::ssize(left_summed_) ? 1 : size_of_axis(axes[i]) / of_sums.tiles(i));
    }
    const auto merged = [&](Op shard, const Factor& like, const Dims& summed) {
      const int64_t batch = product(pick(shard.dims(), batch_));
      const int64_t depth = product(pick(shard.dims(), summed));
      const int64_t side = shard.numel() / batch / depth;
      return like.is_transposed() ? Factor{reshape(shard, {batch, depth, side}), 1}
                                  : Factor{reshape(shard, {batch, side, depth}), 2};
    };
    const Op sums = hlo::on_shards(
        {left_, right_}, {Sharding(left), Sharding(right)}, {of_sums}, [&](const Ops& shards) {
          return Ops{reshape(
              multiply(merged(shards[0], a_, left_summed_), merged(shards[1], b_, right_summed_)),
              dims)};
        })[0];
    const Dims partial = range(0, std::ssize(left_summed_));
    return product(pick(sums.dims(), partial)) == 1 ? sums : reduce_sum(sums, partial);
  }

  Factor a_;
  Factor b_;
  Op left_;
  Op right_;
  Dims batch_;
  Dims left_summed_;
  Dims right_summed_;
  // Those of the result, in order.
  std::vector<Axis> kept_;
};

}  // namespace

Op multiply_unmerged(const Factor& a, const Factor& b, bool may_round, Op bias) {
  return UnmergedProduct(a, b).write(may_round, bias);
}

}  // namespace torch_pjrt::ops
