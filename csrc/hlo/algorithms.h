// Loops, and the operations that are whole algorithms.
#pragma once

#include "hlo/arrays.h"

namespace torch_pjrt::hlo {

// Both functions may use any value from outside.
Ops while_loop(const Ops& state, const std::function<Op(const Ops&)>& goes_on,
               const std::function<Ops(const Ops&)>& step);
// Steps once for each int64 from zero up to `count`.
Ops for_loop(Op count, const Ops& state, const std::function<Ops(Op, const Ops&)>& step);

// What `function` gives for all rows along `axis`, by a loop over at most `rows` of them at a time.
// It gets a slice of each array, and its result has those rows along the same axis.
Op map_in_blocks(const Ops& arrays, int64_t axis, int64_t rows, const Type& result,
                 const std::function<Op(const Ops&)>& function);

// Outputs `places` of SplitMix64 started from `key`. Both are uint64.
Op split_mix(Op key, Op places);
// The key whose stream starts `count` places later.
Op split_mix_skipped(Op key, Op count);

// Stable. Sorts every array by the first.
Ops sort(const Ops& arrays, int64_t axis, const Combine& precedes);
// Along the last axis, in the total order of floats: the values, and their int32 positions.
Ops top_k(Op x, int64_t k);

// Along the last axis. `kind` is FFT, IFFT, RFFT or IRFFT; the inverses divide by `length`.
Op fft(Op x, std::string_view kind, int64_t length);

// These take batches of matrices. A factor that does not exist is NaN.
Op lower_cholesky(Op a);
// x such that a x = b.
Op triangular_solve(Op a, Op b, bool lower, bool unit_diagonal = false);
// LAPACK's geqrf and orgqr.
Ops householder_factors(Op a);
Op householder_product(Op reflectors, Op scales);

}  // namespace torch_pjrt::hlo
