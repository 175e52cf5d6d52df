// A recording is what one thread has recorded between two cuts, with all that it takes to run only
// the start of that and to undo the rest.
#pragma once

#include "trace/cut.h"
#include "trace/storage.h"
#include "trace/user_thread.h"

namespace torch_pjrt::trace {

// Positions count nodes: position n is after the first n of them.
struct Recording {
  // One entry of the undo log: at `position`, the storage let go of `old`.
  struct Change {
    StorageLink storage;
    size_t position;
    // The first byte of the piece that changed, unless the whole value did.
    std::optional<int64_t> piece;
    // Null if there was none.
    ValuePtr old;
    ir::Ref old_ref = ir::kNoRef;
  };
  // Nodes that run together or not at all. See UserThread::transaction.
  struct Transaction {
    int64_t id;
    size_t begin;
    size_t end;
  };

  size_t size() const { return whole.graph.nodes.size(); }

  // The nodes between two positions, as a cut that keeps what later nodes and an undoing need.
  // The nodes before `begin` must have run.
  Cut part(size_t begin, size_t end) const;
  // A position between the two at which the nodes may be divided, if there is one.
  std::optional<size_t> middle(size_t begin, size_t end) const;
  // Frees the buffers that nothing from `position` on can need.
  void free_before(size_t position) const;
  // Gives up the nodes from `position` on, and keeps only the changes and transactions that are to
  // be undone. Their old values are held from now on.
  void cancel_from(size_t position, const std::exception_ptr& error);
  // Cancels all of it, without telling its effects, which no peer has been promised.
  void withdraw(const std::exception_ptr& error);

  UserThreadPtr thread;
  // The thread that made the cut, which need not be the same.
  UserThreadPtr launched_by;
  // Not yet prepared.
  Cut whole;
  // By Ref, whether they are outputs or not.
  std::vector<ValuePtr> results;
  std::vector<Change> changes;
  std::vector<Transaction> transactions;
  std::vector<Held> restored;
};

}  // namespace torch_pjrt::trace
