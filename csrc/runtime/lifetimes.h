// How long the interpreter needs each value.
#pragma once

#include <limits>

#include "ir/computation.h"

namespace torch_pjrt::runtime {

// The nodes from `begin` up to `end`.
struct NodeRange {
  size_t begin;
  size_t end;
};

// The values of a computation in one list: its inputs, then its results.
class Lifetimes {
 public:
  static constexpr size_t kForEver = std::numeric_limits<size_t>::max();

  explicit Lifetimes(const ir::Computation& computation);

  size_t size() const { return ends_.size(); }
  size_t index_of(ir::Ref ref) const { return ir::is_input(ref) ? ~ref : inputs_ + ref; }
  // Whether no node from `position` on needs the value.
  bool is_dead_at(ir::Ref ref, size_t position) const { return ends_[index_of(ref)] <= position; }
  // Of a value that some node reads: whether that is its only use.
  bool is_read_once(ir::Ref ref) const {
    return !is_shared_[index_of(ref)] && ends_[index_of(ref)] != kForEver;
  }

 private:
  size_t inputs_;
  std::vector<size_t> ends_;
  std::vector<bool> is_shared_;
};

// The memory that a run takes beside that of its inputs, without what kernels take for themselves.
int64_t bytes_to_interpret(const ir::Computation& computation);

}  // namespace torch_pjrt::runtime
