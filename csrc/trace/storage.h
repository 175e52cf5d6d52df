#pragma once

#include <atomic>
#include <map>

#include "trace/value.h"

namespace torch_pjrt::trace {

class Storage;
class Tape;
struct UserThread;

// A weak reference: it is set to null, under the tape's lock, when the storage is destroyed.
using StorageLink = std::shared_ptr<std::atomic<Storage*>>;

// The bytes that a tensor and its views share. A write replaces the value, so every view sees it.
// Only its tape reads or changes a storage, under its lock.
class Storage {
 public:
  Storage(int64_t bytes, Tape& tape);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  int64_t bytes() const { return bytes_; }

 private:
  friend class Tape;

  int64_t bytes_;
  std::atomic<Tape*> tape_;
  // A capture's tape lives as long as any of its storages.
  std::shared_ptr<Tape> kept_tape_;
  // Absent until something is written.
  Held value_;
  std::shared_ptr<const Sharing> sharing_;
  // If set, every value that it gets passes through this, and so keeps the user's sharding.
  ir::PrimitivePtr mark_;
  // Disjoint ranges written since, by first byte. They are joined by a read that spans them, or by
  // the next cut of the thread that wrote the first.
  std::map<int64_t, Held> pieces_;
  const UserThread* writer_of_pieces_ = nullptr;
  // Made when the tape first has to remember this storage.
  StorageLink link_;
};

// Where a tensor starts: its offset counts elements of its own dtype.
struct Place {
  Storage* storage;
  int64_t offset;
};

}  // namespace torch_pjrt::trace
