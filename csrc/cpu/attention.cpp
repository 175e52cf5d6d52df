// Float32 attention on arrays of [batch, position, head, feature], a block of scores at a time.
// A block has a row for each key and a column for each query, so softmax only combines whole rows.
// The configuration is the scale's bits, whether it is causal, and whether the last operand is a
// mask of [batch or 1, head or 1, query or 1, key]. The others of rank four may have any strides,
// if a head's features are contiguous.
#include <array>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace torch_pjrt::cpu {
namespace {

constexpr int64_t kKeys = 16 * kTileRows;
using Row = std::array<float, kPanel>;

struct Heads {
  explicit Heads(const Array& array)
      : data(floats(array)),
        length(array.dims[1]),
        count(array.dims[2]),
        features(array.dims[3]),
        row(array.strides.empty() ? count * features : array.strides[1]),
        batch_stride(array.strides.empty() ? length * row : array.strides[0]),
        head_stride(array.strides.empty() ? features : array.strides[2]) {}

  float* at(int64_t batch, int64_t position, int64_t head) const {
    return data + batch * batch_stride + position * row + head * head_stride;
  }

  float* data;
  int64_t length;
  int64_t count;
  int64_t features;
  int64_t row;
  int64_t batch_stride;
  int64_t head_stride;
};

// Some queries of one head.
struct Queries {
  int64_t lanes() const { return parts_in(positions.size, 16) * 16; }

  int64_t batch;
  int64_t head;
  Range positions;
};

// Hands out this thread's working memory. What it held before is still there.
class Workspace {
 public:
  float* panel(int64_t rows) {
    thread_local std::vector<std::vector<AlignedRow>> panels;
    if (next_ == panels.size()) panels.emplace_back();
    std::vector<AlignedRow>& kept = panels[next_++];
    kept.resize(std::max<size_t>(kept.size(), rows + kTileRows));
    return kept[0].values.data();
  }

 private:
  struct alignas(64) AlignedRow {
    Row values;
  };
  size_t next_ = 0;
};

// Makes the scores of some queries, for one block of keys after another.
class Scores {
 public:
  Scores(const KernelCall& call, Workspace& workspace)
      : query(call.operand(0)),
        key(call.operand(1)),
        value(call.operand(2)),
        scale(static_cast<float>(std::bit_cast<double>(call.config[0]))),
        block(workspace.panel(kKeys)),
        keys(workspace.panel(parts_in(kKeys * key.features, kPanel))),
        values(workspace.panel(parts_in(kKeys * value.features, kPanel))),
        is_causal_(call.config[1] != 0),
        mask_(call.config[2] != 0 ? call.operand(call.operands.size() - 1) : Array{}),
        queries_(workspace.panel(query.features)),
        masks_(workspace.panel(kKeys)) {}

  // Returns how many keys they see, rounded up to whole tiles.
  int64_t start(const Queries& some) {
    some_ = some;
    pack(query, queries_);
    return is_causal_ ? std::min(key.length, parts_in(some.positions.end(), kTileRows) * kTileRows)
                      : key.length;
  }

  // A row for each feature.
  void pack(const Heads& heads, float* panel) const {
    copy_block({heads.at(some_.batch, some_.positions.start, some_.head), 1, heads.row},
               heads.features, some_.positions.size, panel, kPanel);
  }
  void unpack(const float* panel, const Heads& heads) const {
    copy_block({panel, 1, kPanel}, some_.positions.size, heads.features,
               heads.at(some_.batch, some_.positions.start, some_.head), heads.row);
  }

  TORCH_PJRT_WIDELY_VECTORIZED void compute(Range seen) const {
    const int64_t head = some_.head / (query.count / key.count);
    const int64_t count = some_.positions.size;
    copy_block({key.at(some_.batch, seen.start, head), key.row, 1}, seen.size, key.features, keys,
               key.features);
    copy_block({value.at(some_.batch, seen.start, head), value.row, 1}, seen.size, value.features,
               values, value.features);
    multiply_block(
        {{keys, key.features, 1}, queries_, block, seen.size, count, key.features, true});
    const bool has_mask = mask_.data != nullptr;
    if (has_mask) {
      const int64_t matrix =
          some_.batch % mask_.dims[0] * mask_.dims[1] + some_.head % mask_.dims[1];
      const Strided mask{floats(mask_) + matrix * mask_.dims[2] * key.length, 1,
                         mask_.dims[2] == 1 ? 0 : key.length};
      copy_block(mask.from(seen.start, some_.positions.start), seen.size, count, masks_, kPanel);
    }
    const auto lanes = static_cast<int>(some_.lanes());
    const float factor = scale;
    for (int64_t i = 0; i < seen.size; ++i) {
      float* const row = block + i * kPanel;
      const float* const added = masks_ + i * kPanel;
      const auto first_seeing =
          static_cast<int>(is_causal_ ? seen.start + i - some_.positions.start : 0);
#pragma omp simd
      for (int j = 0; j < lanes; ++j) {
        const float bias = added[j];
        const float score = row[j] * factor + (has_mask ? bias : 0);
        row[j] = j < first_seeing ? -HUGE_VALF : score;
      }
    }
  }

  Heads query;
  Heads key;
  Heads value;
  float scale;
  // Of the latest keys.
  float* block;
  float* keys;
  float* values;

 private:
  bool is_causal_;
  Array mask_;
  float* queries_;
  float* masks_;
  Queries some_{};
};

[[gnu::always_inline]] inline void scale_columns(float* panel, int64_t rows, int64_t lanes,
                                                 const Row& factors) {
  for (int64_t i = 0; i < rows; ++i) {
#pragma omp simd
    for (int64_t j = 0; j < lanes; ++j) panel[i * kPanel + j] *= factors[j];
  }
}

// A query whose keys are all masked gives zeros, not NaN.
TORCH_PJRT_WIDELY_VECTORIZED void attend(const KernelCall& call, const Queries& some) {
  Workspace workspace;
  Scores scores(call, workspace);
  const int64_t features = scores.value.features;
  const int64_t lanes = some.lanes();
  float* const mixed = workspace.panel(features);
  Row largest;
  largest.fill(-HUGE_VALF);
  Row shift{};
  Row sum{};
  Row factor{};
  for (int64_t first = 0, end = scores.start(some); first < end; first += kKeys) {
    const int64_t count = std::min(kKeys, end - first);
    scores.compute({first, count});
    float* const block = scores.block;
    factor = largest;
    for (int64_t i = 0; i < count; ++i) {
#pragma omp simd
      for (int64_t j = 0; j < lanes; ++j) largest[j] = std::max(largest[j], block[i * kPanel + j]);
    }
#pragma omp simd
    for (int64_t j = 0; j < lanes; ++j) {
      shift[j] = largest[j] == -HUGE_VALF ? 0 : largest[j];
      factor[j] = exponential(factor[j] - shift[j]);
      sum[j] *= factor[j];
    }
    for (int64_t i = 0; i < count; ++i) {
#pragma omp simd
      for (int64_t j = 0; j < lanes; ++j)
        sum[j] += block[i * kPanel + j] = exponential(block[i * kPanel + j] - shift[j]);
    }
    if (first != 0) scale_columns(mixed, features, lanes, factor);
    multiply_block({{scores.values, 1, features},
                    block,
                    mixed,
                    features,
                    some.positions.size,
                    count,
                    first == 0});
  }
  const Heads& query = scores.query;
  float* const logarithms = floats(call.result(1)) +
                            (some.batch * query.length + some.positions.start) * query.count +
                            some.head;
  for (int64_t j = 0; j < some.positions.size; ++j) {
    const float total = sum[j] == 0 ? 1 : sum[j];
    factor[j] = 1 / total;
    logarithms[j * query.count] = shift[j] + std::log(total);
  }
  scale_columns(mixed, features, lanes, factor);
  scores.unpack(mixed, Heads(call.result(0)));
}

int64_t threads_for_attention(const KernelCall& call) {
  const Heads query(call.operand(0));
  return threads_for(call, 2 * call.operand(0).dims[0] * query.length * query.count *
                               query.features * call.operand(1).dims[1]);
}

// (query, key, value) -> (output, the logarithms of the sums as [batch, position, head])
void attention(const KernelCall& call) {
  const Heads query(call.operand(0));
  const int64_t blocks = parts_in(query.length, kPanel);
  for_each_task(call, threads_for_attention(call), call.operand(0).dims[0] * query.count * blocks,
                [&](int64_t task) {
                  // The last queries see the most keys, so they go first.
                  const Range positions =
                      Range::part(blocks - 1 - task % blocks, blocks, query.length, kPanel);
                  attend(call,
                         {task / blocks / query.count, task / blocks % query.count, positions});
                });
}

// The gradient of one head's keys or values, as it builds up. It has a panel for every 64 features.
class Accumulator {
 public:
  Accumulator(const Heads& result, Workspace& workspace)
      : result_(result),
        panels_(parts_in(result.features, kPanel)),
        rows_(result.length + kTileRows),
        sums_(workspace.panel(panels_ * rows_)),
        partners_(workspace.panel(panels_ * kPanel)) {
    std::fill_n(sums_, panels_ * rows_ * kPanel, 0.0F);
  }

  // What the blocks of these queries will be multiplied by.
  void start(const Heads& partner, const Queries& some) {
    queries_ = some.positions.size;
    for (int64_t i = 0; i < panels_; ++i) {
      copy_block(
          {partner.at(some.batch, some.positions.start, some.head) + i * kPanel, partner.row, 1},
          queries_, columns(i), partners_ + i * kPanel * kPanel, kPanel);
    }
  }

  void add(const float* block, Range keys) const {
    for (int64_t i = 0; i < panels_; ++i) {
      multiply_block({{block, kPanel, 1},
                      partners_ + i * kPanel * kPanel,
                      sums_ + (i * rows_ + keys.start) * kPanel,
                      keys.size,
                      columns(i),
                      queries_,
                      false});
    }
  }

  void store(int64_t batch, int64_t head) const {
    for (int64_t i = 0; i < panels_; ++i) {
      copy_block({sums_ + i * rows_ * kPanel, kPanel, 1}, result_.length, columns(i),
                 result_.at(batch, 0, head) + i * kPanel, result_.row);
    }
  }

 private:
  int64_t columns(int64_t panel) const {
    return std::min(kPanel, result_.features - panel * kPanel);
  }

  Heads result_;
  int64_t panels_;
  int64_t rows_;
  float* sums_;
  float* partners_;
  int64_t queries_ = 0;
};

// For one head of the keys, and all the queries that share it.
TORCH_PJRT_WIDELY_VECTORIZED void differentiate(const KernelCall& call, int64_t batch,
                                                int64_t key_head) {
  Workspace workspace;
  Scores scores(call, workspace);
  const Heads& query = scores.query;
  const Heads output(call.operand(3));
  const Heads grad(call.operand(5));
  Accumulator key_grads(Heads(call.result(1)), workspace);
  Accumulator value_grads(Heads(call.result(2)), workspace);
  float* const grads = workspace.panel(grad.features);
  float* const query_grads = workspace.panel(query.features);
  float* const score_grads = workspace.panel(kKeys);
  float* const block = scores.block;
  const float scale = scores.scale;
  const int64_t sharing = query.count / scores.key.count;
  const int64_t blocks = parts_in(query.length, kPanel);
  for (int64_t task = 0; task < sharing * blocks; ++task) {
    const Queries some{batch, key_head * sharing + task / blocks,
                       Range::part(task % blocks, blocks, query.length, kPanel)};
    const auto [position, queries] = some.positions;
    const int64_t lanes = some.lanes();
    const int64_t end = scores.start(some);
    scores.pack(grad, grads);
    key_grads.start(query, some);
    value_grads.start(grad, some);
    Row logarithm{};
    Row expected{};
    for (int64_t j = 0; j < queries; ++j) {
      logarithm[j] =
          floats(call.operand(4))[(batch * query.length + position + j) * query.count + some.head];
      const float* const a = grad.at(batch, position + j, some.head);
      const float* const b = output.at(batch, position + j, some.head);
      expected[j] =
          static_cast<float>(sum_over(grad.features, [&](int64_t i) { return a[i] * b[i]; }));
    }
    for (int64_t first = 0; first < end; first += kKeys) {
      const Range keys{first, std::min(kKeys, end - first)};
      scores.compute(keys);
      multiply_block({{scores.values, grad.features, 1},
                      grads,
                      score_grads,
                      keys.size,
                      queries,
                      grad.features,
                      true});
      for (int64_t i = 0; i < keys.size * kPanel; i += kPanel) {
#pragma omp simd
        for (int64_t j = 0; j < lanes; ++j) {
          block[i + j] = exponential(block[i + j] - logarithm[j]);
          score_grads[i + j] = block[i + j] * (score_grads[i + j] - expected[j]) * scale;
        }
      }
      multiply_block({{scores.keys, 1, query.features},
                      score_grads,
                      query_grads,
                      query.features,
                      queries,
                      keys.size,
                      first == 0});
      key_grads.add(score_grads, keys);
      value_grads.add(block, keys);
    }
    scores.unpack(query_grads, Heads(call.result(0)));
  }
  key_grads.store(batch, key_head);
  value_grads.store(batch, key_head);
}

// (query, key, value, output, logarithms, the output's gradient) -> the first three's gradients
void attention_gradients(const KernelCall& call) {
  const int64_t heads = call.operand(1).dims[2];
  for_each_task(call, threads_for_attention(call), call.operand(1).dims[0] * heads,
                [&](int64_t task) { differentiate(call, task / heads, task % heads); });
}

}  // namespace

const Kernel kAttention{"torch_pjrt.attention",
                        {f32(4), f32(4), f32(4), {DType::kF32, 4, true}},
                        {f32(4), f32(3)},
                        attention};
const Kernel kAttentionBackward{
    "torch_pjrt.attention_backward",
    {f32(4), f32(4), f32(4), f32(4), f32(3), f32(4), {DType::kF32, 4, true}},
    {f32(4), f32(4), f32(4)},
    attention_gradients};

}  // namespace torch_pjrt::cpu
