// A collective in StableHLO's own terms.
//
// StableHLO has four that every plugin runs, all with shares of one size and no root. So a rank
// packs its input into rows of one width, one of the four exchanges the rows, and the rank unpacks
// what it is to keep. Only the middle step involves the others, and it is the same on all of them.
// Data that is only moved travels as integers, which keeps its bits.
#pragma once

#include "distributed/arrays.h"
#include "transport/collective.h"

namespace torch_pjrt::distributed {

class NativeForm {
 public:
  // With `keeps_halves`, half types are added as they are, which halves the bytes sent.
  NativeForm(const transport::Collective& collective, int64_t rank, int64_t ranks,
             bool keeps_halves = false);

  // Only in an all-to-all can it differ between the ranks, who must then take the largest.
  int64_t width() const { return width_; }
  Type sent_type(int64_t width) const;
  Type received_type(int64_t width) const;

  // Without any part, as on a rank that only receives, the rows are zeros.
  hlo::Op pack(hlo::Builder& builder, const hlo::Ops& parts) const;
  // `replicas` are the numbers that the program knows the ranks by.
  hlo::Op exchange(hlo::Op sent, const Dims& replicas) const;
  hlo::Ops unpack(hlo::Op received, const Parts& parts) const;
  // Throws unless a program can be written without asking the other ranks for their width.
  void check_portable() const;
  // All three steps, for a program that is exported.
  hlo::Ops write(hlo::Builder& builder, const hlo::Ops& operands, const Parts& results,
                 const Dims& replicas) const;

  // Pads or trims the rows of an all-to-all.
  hlo::Op with_width(hlo::Op rows, int64_t width) const;

 private:
  enum class Primitive : uint8_t { kAllReduce, kReduceScatter, kAllGather, kAllToAll };

  hlo::Op to_wire(hlo::Op part) const;
  hlo::Op from_wire(hlo::Op flat) const;
  hlo::Op fold(hlo::Op rows) const;

  transport::Collective collective_;
  int64_t ranks_;
  // Whether the ranks' rows are gathered, and reduced by each for itself.
  bool folds_;
  // Whether the plugin does the arithmetic.
  bool reduces_;
  Primitive primitive_;
  DType wire_;
  // The numbers in each row that mean something. A complex element counts as two.
  Dims sent_;
  Dims kept_;
  int64_t width_;
};

}  // namespace torch_pjrt::distributed
