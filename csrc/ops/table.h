// The table of lowerings. Each file of this folder adds one family of ops to it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ops/call.h"

namespace torch_pjrt::ops {

// One value for each result in the schema. Each is then converted to its result's dtype, and
// reshaped or broadcast to its shape.
struct Results {
  Results(Op only) : values{only} {}            // NOLINT(google-explicit-constructor)
  Results(Ops all) : values(std::move(all)) {}  // NOLINT(google-explicit-constructor)
  Results(std::initializer_list<Op> all) : values(all) {}
  Ops values;
};

using Lower = std::function<Results(Call&)>;

struct Traits {
  // Without this, complex operands run on the CPU.
  bool complex = false;
  // A static number is part of the signature, and a dynamic one may change between calls. Arguments
  // of type Scalar are dynamic, but for these.
  std::vector<std::string> static_scalars;
  // Arguments of type float are static, but for these.
  std::vector<std::string> dynamic_floats;
  // For a family with a form for each: how many of the last axes the op works along.
  int64_t spatial_rank = 0;
  // The CPU's kernel is tried on zeros, or on ones for an op that would refuse zeros.
  bool probes_ones = false;
  // A result's size may be worked out from the arguments, rather than be one of their sizes.
  bool derives_sizes = false;
  // The result has the memory format of `self`, which its meta kernel does not say.
  bool keeps_memory_format = false;
  // The op runs once for each position of its lists, and the lowering sees single tensors.
  bool per_tensor = false;
  // The result is the operands joined, so a read of it may go to one of them instead.
  bool concatenates = false;
  // It is like a matmul, whose work is the root of its three arrays' sizes multiplied.
  bool contracts = false;
  // It only moves data, and so rounds nothing.
  bool moves_data = false;
  // The CPU's kernel reads tensors that the lowering does not, so the interpreter needs them all.
  bool reads_all = false;
  // If set, the CPU is asked about each call whose dynamic numbers this does not vouch for.
  std::function<bool(const std::vector<double>&)> are_usual;
  // If set, calls that it refuses run on the CPU. It is asked before the results are known.
  std::function<bool(const Signature&)> accepts;
  // If set, the CPU's kernel is not probed. This checks the arguments, and the results are new and
  // contiguous.
  std::function<std::vector<Type>(const Signature&)> result_types;
};

struct Lowering {
  Lower lower;
  Traits traits;
};

class Table {
 public:
  // `names` are ATen overloads apart by spaces, such as "add.Tensor add.Scalar". A functional
  // overload brings its in-place and out= forms with it.
  void add(std::string_view names, const Lower& lower, const Traits& traits = {});

  const std::map<std::string, Lowering>& entries() const { return entries_; }

 private:
  std::map<std::string, Lowering> entries_;
};

const Table& lowerings();

void add_activations(Table& table);
void add_attention(Table& table);
void add_convolution(Table& table);
void add_ctc(Table& table);
void add_distances(Table& table);
void add_embedding(Table& table);
void add_fourier(Table& table);
void add_indexing(Table& table);
void add_linear_algebra(Table& table);
void add_losses(Table& table);
void add_movement(Table& table);
void add_normalization(Table& table);
void add_optimizers(Table& table);
void add_pointwise(Table& table);
void add_pooling(Table& table);
void add_matmul(Table& table);
void add_random(Table& table);
void add_recurrent(Table& table);
void add_reductions(Table& table);
void add_resampling(Table& table);
void add_sorting(Table& table);
void add_special(Table& table);

}  // namespace torch_pjrt::ops
