// The float32 loop of one recurrent layer, with its weight packed once. Sequences are
// [time, batch, feature]. Samples are independent, so threads share the batch and never meet.
#include "cpu/recurrent.h"

#include <memory>

#include "cpu/gemm.h"
#include "cpu/kernels.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {
namespace {

// Rows of 64-byte lines, with room for whole panels.
class AlignedRows {
 public:
  AlignedRows(int64_t rows, int64_t columns)
      : row(parts_in(columns, kPanel) * kPanel),
        lines_(std::make_unique_for_overwrite<Line[]>(rows * row / 16)) {}
  float* at(int64_t index) const { return lines_[0].floats + index * row; }

  int64_t row;

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  std::unique_ptr<Line[]> lines_;
};

class PackedWeight {
 public:
  PackedWeight(const KernelCall& call, Matrix weight, int64_t depth, int64_t columns)
      : depth_(depth), columns_(columns), panels_(depth, columns) {
    for_each_range(call, parts_in(columns, kPanel), depth * kPanel, [&](Range some) {
      const int64_t start = some.start * kPanel;
      pack_panels(weight, {0, depth}, {start, std::min(some.size * kPanel, columns - start)},
                  panels_.at(0) + start * depth);
    });
  }

  void multiply(const KernelCall& call, int64_t threads, const float* left, int64_t rows,
                const AlignedRows& sums) const {
    for_each_task(call, threads, parts_in(columns_, kPanel), [&](int64_t panel) {
      const int64_t start = panel * kPanel;
      for (int64_t k = 0; k < depth_; k += kLayer) {
        multiply_block({{left + k, depth_, 1},
                        panels_.at(0) + start * depth_ + k * kPanel,
                        sums.at(0) + start,
                        rows,
                        std::min(kPanel, columns_ - start),
                        std::min(kLayer, depth_ - k),
                        k == 0,
                        sums.row});
      }
    });
  }

 private:
  // So much of a panel stays in the first-level cache from one tile to the next.
  static constexpr int64_t kLayer = 128;

  int64_t depth_;
  int64_t columns_;
  AlignedRows panels_;
};

// One sample's step. The gates have two shares, the input's and the hidden state's.
struct CellStep {
  float both(int64_t gate, int64_t j) const {
    return input[gate * size + j] + hidden[gate * size + j];
  }

  int64_t size;
  const float* input;
  const float* hidden;
  const float* h;
  const float* c;
};

void advance(CellKind cell, const CellStep s, float* h, float* c) {
  if (cell == kLstm) {
#pragma omp simd
    for (int64_t j = 0; j < s.size; ++j) {
      c[j] = logistic(s.both(1, j)) * s.c[j] +
             logistic(s.both(0, j)) * hyperbolic_tangent(s.both(2, j));
      h[j] = logistic(s.both(3, j)) * hyperbolic_tangent(c[j]);
    }
    return;
  }
  std::copy_n(s.c, s.size, c);
  if (cell == kGru) {
#pragma omp simd
    for (int64_t j = 0; j < s.size; ++j) {
      const int64_t n = 2 * s.size + j;
      const float fresh = hyperbolic_tangent(s.input[n] + logistic(s.both(0, j)) * s.hidden[n]);
      h[j] = fresh + logistic(s.both(1, j)) * (s.h[j] - fresh);
    }
    return;
  }
  const bool is_tanh = cell == kTanhCell;
#pragma omp simd
  for (int64_t j = 0; j < s.size; ++j) {
    const float sum = s.both(0, j);
    const float squashed = hyperbolic_tangent(sum);
    const float rectified = sum < 0 ? 0 : sum;
    h[j] = is_tanh ? squashed : rectified;
  }
}

// `dh` and `dc` come as the new state's gradients, and become the old one's, but for what passes
// through the hidden share. Only in a GRU do the two shares' gradients differ.
void retreat(CellKind cell, const CellStep s, float* dh, float* dc, float* d_hidden,
             float* d_input) {
  const int64_t size = s.size;
  if (cell == kLstm) {
#pragma omp simd
    for (int64_t j = 0; j < size; ++j) {
      const float admitted = logistic(s.both(0, j));
      const float kept = logistic(s.both(1, j));
      const float fresh = hyperbolic_tangent(s.both(2, j));
      const float shown = logistic(s.both(3, j));
      const float squashed = hyperbolic_tangent(kept * s.c[j] + admitted * fresh);
      const float grad = dc[j] + dh[j] * shown * (1 - squashed * squashed);
      d_hidden[j] = grad * fresh * admitted * (1 - admitted);
      d_hidden[size + j] = grad * s.c[j] * kept * (1 - kept);
      d_hidden[2 * size + j] = grad * admitted * (1 - fresh * fresh);
      d_hidden[3 * size + j] = dh[j] * squashed * shown * (1 - shown);
      dh[j] = 0;
      dc[j] = grad * kept;
    }
  } else if (cell == kGru) {
#pragma omp simd
    for (int64_t j = 0; j < size; ++j) {
      const int64_t n = 2 * size + j;
      const float reset = logistic(s.both(0, j));
      const float kept = logistic(s.both(1, j));
      const float fresh = hyperbolic_tangent(s.input[n] + reset * s.hidden[n]);
      const float grad = (dh[j] - dh[j] * kept) * (1 - fresh * fresh);
      d_input[j] = d_hidden[j] = grad * s.hidden[n] * reset * (1 - reset);
      d_input[size + j] = d_hidden[size + j] = dh[j] * (s.h[j] - fresh) * kept * (1 - kept);
      d_input[n] = grad;
      d_hidden[n] = grad * reset;
      dh[j] *= kept;
    }
  } else {
    const bool is_tanh = cell == kTanhCell;
#pragma omp simd
    for (int64_t j = 0; j < size; ++j) {
      const float sum = s.both(0, j);
      const float squashed = hyperbolic_tangent(sum);
      const float through_tanh = dh[j] * (1 - squashed * squashed);
      const float through_relu = sum > 0 ? dh[j] : 0;
      d_hidden[j] = is_tanh ? through_tanh : through_relu;
      dh[j] = 0;
    }
  }
}

void add_row(float* sums, const float* terms, int64_t count) {
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) sums[j] += terms[j];
}

float* row_at(const Array& sequence, int64_t time, int64_t sample) {
  return floats(sequence) + (time * sequence.dims[1] + sample) * sequence.dims[2];
}

// The state before step `time`.
const float* row_before(const Array& first, const Array& sequence, int64_t time, int64_t sample) {
  return time == 0 ? floats(first) + sample * first.dims[1] : row_at(sequence, time - 1, sample);
}

// Calls `work` with some samples, and the threads for each of their products. A batch that is too
// small to share has the columns of each step shared instead, if there are many.
template <typename Work>
void for_each_share(const KernelCall& call, const Array& gates, int64_t size, const Work& work) {
  const int64_t batch = gates.dims[1];
  const int64_t weights = gates.dims[2] * size;
  const int64_t threads = threads_for(call, gates.dims[0] * (batch + 4) * weights);
  const int64_t shares = std::min(threads, parts_in(batch, 4));
  for_each_task(call, shares, shares, [&](int64_t share) {
    work(Range::part(share, shares, batch), shares == 1 ? threads_for(call, 8 * weights) : 1);
  });
}

// (the inputs' share of the gates, h, c, weight, bias) -> every step's h and c
void recur(const KernelCall& call) {
  const auto cell = static_cast<CellKind>(call.config[0]);
  const Array& inputs = call.operand(0);
  const Array& hs = call.result(0);
  const Array& cs = call.result(1);
  const int64_t size = hs.dims[2];
  const int64_t width = inputs.dims[2];
  const PackedWeight weight(call, Matrix::of(call.operand(3), size).transposed(), size, width);
  for_each_share(call, inputs, size, [&](Range samples, int64_t threads) {
    const AlignedRows hiddens(samples.size, width);
    for (int64_t t = 0; t < inputs.dims[0]; ++t) {
      weight.multiply(call, threads, row_before(call.operand(1), hs, t, samples.start),
                      samples.size, hiddens);
      with_widest_vectors([&]<int> {
        for (int64_t i = samples.start; i < samples.end(); ++i) {
          float* const hidden = hiddens.at(i - samples.start);
          add_row(hidden, floats(call.operand(4)), width);
          advance(cell,
                  {size, row_at(inputs, t, i), hidden, row_before(call.operand(1), hs, t, i),
                   row_before(call.operand(2), cs, t, i)},
                  row_at(hs, t, i), row_at(cs, t, i));
        }
      });
    }
  });
}

// (the hidden share of the gates, the inputs' share, weight, the h before each step, c, every
// step's c, the gradients of every step's h and c) -> the gradients of the hidden share, in its
// place, of h and of c; for a GRU also that of the inputs' share.
void recur_backward(const KernelCall& call) {
  const auto cell = static_cast<CellKind>(call.config[0]);
  const Array& hiddens = call.result(0);
  const Array& d_inputs = call.result(cell == kGru ? 3 : 0);
  const int64_t size = call.operand(2).dims[1];
  const PackedWeight weight(call, Matrix::of(call.operand(2), size), hiddens.dims[2], size);
  for_each_share(call, hiddens, size, [&](Range samples, int64_t threads) {
    const AlignedRows through_weight(samples.size, size);
    float* const dh = floats(call.result(1)) + samples.start * size;
    float* const dc = floats(call.result(2)) + samples.start * size;
    std::fill_n(dh, samples.size * size, 0.0F);
    std::fill_n(dc, samples.size * size, 0.0F);
    for (int64_t t = hiddens.dims[0]; t-- > 0;) {
      with_widest_vectors([&]<int> {
        add_row(dh, row_at(call.operand(6), t, samples.start), samples.size * size);
        add_row(dc, row_at(call.operand(7), t, samples.start), samples.size * size);
        for (int64_t i = samples.start, at = 0; i < samples.end(); ++i, at += size) {
          retreat(
              cell,
              {size, row_at(call.operand(1), t, i), row_at(hiddens, t, i),
               row_at(call.operand(3), t, i), row_before(call.operand(4), call.operand(5), t, i)},
              dh + at, dc + at, row_at(hiddens, t, i), row_at(d_inputs, t, i));
        }
      });
      weight.multiply(call, threads, row_at(hiddens, t, samples.start), samples.size,
                      through_weight);
      for (int64_t i = 0; i < samples.size; ++i) add_row(dh + i * size, through_weight.at(i), size);
    }
  });
}

}  // namespace

const Kernel kRecur{
    "torch_pjrt.recur", {f32(3), f32(2), f32(2), any(2), f32(1)}, {f32(3), f32(3)}, recur};
const Kernel kRecurBackward{"torch_pjrt.recur_backward",
                            {f32(3), f32(3), any(2), f32(3), f32(2), f32(3), f32(3), f32(3)},
                            {f32(3), f32(2), f32(2), {DType::kF32, 3, true}},
                            recur_backward,
                            1};

}  // namespace torch_pjrt::cpu
