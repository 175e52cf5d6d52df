// Sums down the columns of a matrix, which is read once and in order.
#pragma once

#include <vector>

#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace torch_pjrt::cpu {

// Threads share the rows. `term` gets an element's position and its column, and takes as long as
// `cost` multiplications.
template <typename Term>
std::vector<double> sum_down_columns(const KernelCall& call, int64_t rows, int64_t width,
                                     const Term& term, int64_t cost = kElementCost) {
  const int64_t shares = threads_for(call, rows * width * cost);
  const int64_t apart = width + 16;  // So that no two threads write to one cache line.
  std::vector<double> sums(shares * apart);
  for_each_task(call, shares, shares, [&](int64_t share) {
    with_widest_vectors(
        [=, total = &sums[share * apart], own = Range::part(share, shares, rows)]<int> {
          int64_t at = own.start * width;
          for (; at + 4 * width <= own.end() * width; at += 4 * width) {
#pragma omp simd
            for (int64_t j = 0; j < width; ++j) {
              total[j] += (term(at + j, j) + term(at + width + j, j)) +
                          (term(at + 2 * width + j, j) + term(at + 3 * width + j, j));
            }
          }
          for (; at < own.end() * width; at += width) {
            for (int64_t j = 0; j < width; ++j) total[j] += term(at + j, j);
          }
        });
  });
  for (int64_t i = apart; i < shares * apart; ++i) sums[i % apart] += sums[i];
  sums.resize(width);
  return sums;
}

}  // namespace torch_pjrt::cpu
