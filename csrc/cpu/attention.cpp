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
// Along the diagonal of a causal head, a block has this many keys, and that many queries fewer.
constexpr int64_t kStair = 16;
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
  Lines lines(int64_t batch, Range positions, int64_t head) const {
    return {{at(batch, positions.start, head), DType::kF32, row, 1}, positions.size, features};
  }
  // As much of a head as is worth fetching ahead. In a longer one, arithmetic is the limit.
  Lines first_lines(int64_t batch, int64_t head) const {
    return lines(batch, {0, std::min(length, 2 * kPanel)}, head);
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

// Some keys, and how many of the first queries see none of them.
struct Keys : Range {
  int64_t blind;
};

// Fetches the next task's arrays during this one's products. A head lies in short pieces, which the
// CPU does not foresee.
class Lookahead {
 public:
  void add(const Lines& lines) { queue_.at(size_++) = lines; }

  void multiply(Block block) {
    Lines& current = prefetches_.blocks[0];
    if (current.size() == 0 && taken_ < size_) current = queue_[taken_++];
    block.prefetches = current.size() != 0 ? &prefetches_ : nullptr;
    multiply_block(block);
  }

 private:
  std::array<Lines, 8> queue_;
  size_t size_ = 0;
  size_t taken_ = 0;
  Prefetches prefetches_;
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
  Scores(const KernelCall& call, Workspace& workspace, Lookahead& lookahead)
      : query(call.operand(0)),
        key(call.operand(1)),
        value(call.operand(2)),
        scale(static_cast<float>(std::bit_cast<double>(call.config[0]))),
        block(workspace.panel(kKeys)),
        lookahead_(lookahead),
        is_causal_(call.config[1] != 0),
        mask_(call.config[2] != 0 ? call.operand(call.operands.size() - 1) : Array{}),
        queries_(workspace.panel(query.features)),
        masks_(workspace.panel(kKeys)) {}

  // Returns the first keys, which they all may see.
  Keys start(const Queries& some) {
    some_ = some;
    pack(query, queries_);
    return keys_from(0);
  }

  // None, if the queries see no more.
  Keys keys_from(int64_t first) const {
    if (!is_causal_) return {{first, std::min(kKeys, key.length - first)}, 0};
    const int64_t blind = std::max<int64_t>(first - some_.positions.start, 0);
    const int64_t end = std::min(
        {key.length, some_.positions.end(), first + kKeys, some_.positions.start + blind + kStair});
    return {{first, end - first}, blind};
  }

  // Of the keys or the values, where they lie.
  Strided rows_of(const Heads& heads, Keys seen) const {
    return {heads.at(some_.batch, seen.start, some_.head / (query.count / key.count)), heads.row,
            1};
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

  TORCH_PJRT_WIDELY_VECTORIZED void compute(Keys seen) const {
    const int64_t count = some_.positions.size;
    lookahead_.multiply({rows_of(key, seen), queries_ + seen.blind, block + seen.blind, seen.size,
                         count - seen.blind, key.features, true});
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
      for (auto j = static_cast<int>(seen.blind); j < lanes; ++j) {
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

 private:
  Lookahead& lookahead_;
  bool is_causal_;
  Array mask_;
  float* queries_;
  float* masks_;
  Queries some_{};
};

[[gnu::always_inline]] inline void scale_columns(float* panel, int64_t rows, int64_t first,
                                                 int64_t lanes, const Row& factors) {
  for (int64_t i = 0; i < rows; ++i) {
#pragma omp simd
    for (int64_t j = first; j < lanes; ++j) panel[i * kPanel + j] *= factors[j];
  }
}

// A query whose keys are all masked gives zeros, not NaN.
TORCH_PJRT_WIDELY_VECTORIZED void attend(const KernelCall& call, const Queries& some,
                                         Lookahead& lookahead) {
  Workspace workspace;
  Scores scores(call, workspace, lookahead);
  const int64_t features = scores.value.features;
  const int64_t lanes = some.lanes();
  float* const mixed = workspace.panel(features);
  Row largest;
  largest.fill(-HUGE_VALF);
  Row shift{};
  Row sum{};
  Row factor{};
  for (Keys keys = scores.start(some); keys.size > 0; keys = scores.keys_from(keys.end())) {
    const int64_t count = keys.size;
    const int64_t blind = keys.blind;
    scores.compute(keys);
    float* const block = scores.block;
    factor = largest;
    for (int64_t i = 0; i < count; ++i) {
#pragma omp simd
      for (int64_t j = blind; j < lanes; ++j)
        largest[j] = std::max(largest[j], block[i * kPanel + j]);
    }
#pragma omp simd
    for (int64_t j = blind; j < lanes; ++j) {
      shift[j] = largest[j] == -HUGE_VALF ? 0 : largest[j];
      factor[j] = exponential(factor[j] - shift[j]);
      sum[j] *= factor[j];
    }
    for (int64_t i = 0; i < count; ++i) {
#pragma omp simd
      for (int64_t j = blind; j < lanes; ++j)
        sum[j] += block[i * kPanel + j] = exponential(block[i * kPanel + j] - shift[j]);
    }
    if (keys.start != 0) scale_columns(mixed, features, blind, lanes, factor);
    lookahead.multiply({scores.rows_of(scores.value, keys).transposed(), block + blind,
                        mixed + blind, features, some.positions.size - blind, count,
                        keys.start == 0});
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
  scale_columns(mixed, features, 0, lanes, factor);
  scores.unpack(mixed, Heads(call.result(0)));
}

// A thread takes several tasks in a row, so that `work` can be told which comes next, if any.
template <typename Work>
void for_each_with_next(const KernelCall& call, int64_t tasks, const Work& work) {
  const Heads query(call.operand(0));
  const int64_t threads =
      threads_for(call, 2 * call.operand(0).dims[0] * query.length * query.count * query.features *
                            call.operand(1).dims[1]);
  const int64_t runs = std::min(tasks, threads == 1 ? 1 : 8 * threads);
  for_each_task(call, threads, runs, [&](int64_t run) {
    const Range own = Range::part(run, runs, tasks);
    for (int64_t task = own.start; task < own.end(); ++task)
      work(task, task + 1 < own.end() ? std::optional(task + 1) : std::nullopt);
  });
}

// (query, key, value) -> (output, the logarithms of the sums as [batch, position, head])
void attention(const KernelCall& call) {
  const Heads query(call.operand(0));
  const Heads key(call.operand(1));
  const int64_t blocks = parts_in(query.length, kPanel);
  // The last queries see the most keys, so they go first.
  const auto queries_of = [&](int64_t task) {
    return Queries{task / blocks / query.count, task / blocks % query.count,
                   Range::part(blocks - 1 - task % blocks, blocks, query.length, kPanel)};
  };
  const auto work = [&](int64_t task, std::optional<int64_t> next) {
    Lookahead lookahead;
    if (next) {
      const auto [batch, head, positions] = queries_of(*next);
      lookahead.add(query.lines(batch, positions, head));
      lookahead.add(Heads(call.result(0)).lines(batch, positions, head));
      if (*next % blocks == 0) {
        const int64_t key_head = head / (query.count / key.count);
        lookahead.add(key.first_lines(batch, key_head));
        lookahead.add(Heads(call.operand(2)).first_lines(batch, key_head));
      }
    }
    attend(call, queries_of(task), lookahead);
  };
  for_each_with_next(call, call.operand(0).dims[0] * query.count * blocks, work);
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

  void add(const float* block, Keys keys, Lookahead& lookahead) const {
    for (int64_t i = 0; i < panels_; ++i) {
      lookahead.multiply({{block + keys.blind, kPanel, 1},
                          partners_ + (i * kPanel + keys.blind) * kPanel,
                          sums_ + (i * rows_ + keys.start) * kPanel,
                          keys.size,
                          columns(i),
                          queries_ - keys.blind,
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
                                                int64_t key_head, Lookahead& lookahead) {
  Workspace workspace;
  Scores scores(call, workspace, lookahead);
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
    const Keys first = scores.start(some);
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
    for (Keys keys = first; keys.size > 0; keys = scores.keys_from(keys.end())) {
      const int64_t blind = keys.blind;
      scores.compute(keys);
      lookahead.multiply({scores.rows_of(scores.value, keys), grads + blind, score_grads + blind,
                          keys.size, queries - blind, grad.features, true});
      for (int64_t i = 0; i < keys.size * kPanel; i += kPanel) {
#pragma omp simd
        for (int64_t j = blind; j < lanes; ++j) {
          block[i + j] = exponential(block[i + j] - logarithm[j]);
          score_grads[i + j] = block[i + j] * (score_grads[i + j] - expected[j]) * scale;
        }
      }
      lookahead.multiply({scores.rows_of(scores.key, keys).transposed(), score_grads + blind,
                          query_grads + blind, query.features, queries - blind, keys.size,
                          keys.start == 0});
      key_grads.add(score_grads, keys, lookahead);
      value_grads.add(block, keys, lookahead);
    }
    scores.unpack(query_grads, Heads(call.result(0)));
  }
  key_grads.store(batch, key_head);
  value_grads.store(batch, key_head);
}

// (query, key, value, output, logarithms, the output's gradient) -> the first three's gradients
void attention_gradients(const KernelCall& call) {
  const int64_t heads = call.operand(1).dims[2];
  const int64_t sharing = call.operand(0).dims[2] / heads;
  const auto work = [&](int64_t task, std::optional<int64_t> next) {
    Lookahead lookahead;
    if (next) {
      const int64_t batch = *next / heads;
      const int64_t head = *next % heads;
      for (const Array& array : {call.operand(0), call.operand(3), call.operand(5), call.result(0)})
        lookahead.add(Heads(array).first_lines(batch, head * sharing));
      for (const Array& array : {call.operand(1), call.operand(2), call.result(1), call.result(2)})
        lookahead.add(Heads(array).first_lines(batch, head));
    }
    differentiate(call, task / heads, task % heads, lookahead);
  };
  for_each_with_next(call, call.operand(1).dims[0] * heads, work);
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
