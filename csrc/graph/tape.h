// The tape: the nodes recorded since the last cut. One lock guards it and every storage. Nothing
// slow happens under that lock, and nothing that could call Python.
#pragma once

#include <functional>
#include <mutex>
#include <span>

#include "graph/cut.h"
#include "graph/length_limit.h"
#include "graph/storage.h"

namespace torch_pjrt::graph {

class Tape {
 public:
  Tape();

  // Appends a node that reads `operands` and writes `results`, all of them non-empty and within
  // their storages. Returns how urgently the tape should be cut.
  Length record(const TemplatePtr& pattern, std::span<const Place> operands,
                std::span<const Scalar> scalars, std::span<const Place> results);
  // Writes a value that is in the view's stored order.
  void write(const Place& place, const Geometry& view, const ValuePtr& value);
  // Makes `to` start with the bytes of `from`, which is no larger, without copying them.
  void share(Storage& to, Storage& from);

  // Keeps XLA from moving later uses of the storage ahead, or merging them with earlier ones.
  void fence(Storage& storage);

  struct Contents {
    Held value;  // Absent if the storage was never written.
    bool pending;
  };
  Contents contents_of(Storage& storage);
  // Whether the storage's value is computed, and is an array of bytes that fills it.
  bool holds_ready_bytes(Storage& storage);

  // Hands everything over, unless there is nothing. `take` runs under the lock, so that cuts are
  // taken in order.
  void cut(const std::function<void(Cut)>& take);
  // The cut that would be made now, without making it. If `wanted` is given, its outputs are what
  // those storages hold, computed or not.
  Cut preview(const std::optional<std::vector<Storage*>>& wanted = std::nullopt);
  bool is_empty();
  // Zero without a pending effect; else a number that changes whenever anything is recorded.
  uint64_t progress_with_effect();

 private:
  friend class Storage;
  struct Source {
    Ref ref;
    int64_t offset;
  };

  // Moves from the spans.
  static Cut cut_of(Graph graph, std::span<ValuePtr> inputs, std::span<ValuePtr> results);
  void note_sharing(Storage& storage, bool is_copy);
  // Takes the lock, after finding the site if need be.
  std::unique_lock<std::mutex> begin_call();
  Ref ref_of(const ValuePtr& value);
  void check_own(const Storage& storage) const;
  bool is_pending(const Value& value) const;
  Source locate(const Place& place, const Geometry& view);
  void store(const Place& place, const Geometry& view, const ValuePtr& value);
  void replace(Storage& storage, const ValuePtr& value);
  void add_piece(Storage& storage, int64_t begin, const ValuePtr& value);
  void drop_pieces(Storage& storage);
  void join(Storage& storage);
  void update(const Place& place, const Geometry& view, const ValuePtr& value);
  const ValuePtr& defined(Storage& storage, DType dtype);
  // Returns the first result's position in `results_`.
  Ref append(const TemplatePtr& pattern, std::span<const Source> operands,
             std::span<const Scalar> scalars);

  std::mutex mutex_;
  uint64_t number_;
  Graph graph_;
  std::vector<ValuePtr> inputs_;
  std::vector<ValuePtr> results_;
  std::vector<Storage*> in_pieces_;
  bool has_effect_ = false;
  uint64_t recorded_ = 0;
  LengthLimit limit_;
  // When the first node was recorded.
  int64_t start_ = 0;
  // Of the call in hand.
  const Site* site_ = nullptr;

  // Kept between calls to spare the allocations.
  std::vector<Source> sources_;
  std::vector<Ref> refs_;
  std::vector<Scalar> scalars_;
};

}  // namespace torch_pjrt::graph
