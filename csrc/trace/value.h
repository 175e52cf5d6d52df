// A value is an immutable array that holds the bytes of a storage, or of a piece of one.
//
// It is born either ready, by an upload, or pending on a tape. A cut submits the pending values
// that are still held, and the launcher settles each with a buffer or an error. Tapes and cuts
// keep a value alive without holding it: a value that nobody holds can never be read again, so it
// need not be computed, and its buffer can be donated.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "base/type.h"
#include "ir/graph.h"
#include "pjrt/client.h"
#include "trace/user_thread.h"

namespace torch_pjrt::trace {

// Why a storage holds a value that another holds too. It is noted only while sites are tracked.
struct Sharing {
  const Site* site;
  // Else this storage was the source of the copy.
  bool is_copy;
};

// Bad data, such as an index out of range. The program has run all the same.
struct DataError {
  std::exception_ptr error;
  // The thread whose op it was, then those that have used its results. Guarded by the ErrorLog's
  // lock.
  std::vector<UserThreadPtr> threads;
};

struct Value {
  explicit Value(std::shared_ptr<const Type> type) : type(std::move(type)) {}

  void settle(pjrt::Buffer result, std::exception_ptr failure = nullptr) {
    buffer = std::move(result);
    error = std::move(failure);
    settled = true;
  }

  std::atomic<int> holders = 0;

  // How many open recordings have it as an input. The first of them may use `recording` and `ref`.
  std::atomic<int> readers = 0;
  // The number of the recording in which `ref` and `predecessor` count.
  std::atomic<uint64_t> recording = 0;

  // Guarded by the lock of that recording's tape. The type changes only while the value is pending.
  std::shared_ptr<const Type> type;
  ir::Ref ref = ir::kNoRef;
  // The input that this value has replaced in its storage: the best buffer to write it into.
  ir::Ref predecessor = ir::kNoRef;
  // Each expires when its storage lets go of the value.
  std::vector<std::weak_ptr<const Sharing>> sharings;

  // The members below may be read once this is true.
  std::atomic<bool> settled = false;
  pjrt::Buffer buffer;
  std::exception_ptr error;
  // Whether the error says that its op was cancelled for want of memory.
  bool is_lost = false;
  // Whether other ranks must have the same bits. See runtime/replication.h.
  bool is_replicated = false;
  // Whether an accelerator may still be computing it. Until then the next member may change.
  std::atomic<bool> is_in_flight = false;
  // Set if it may have been computed from bad data.
  std::shared_ptr<DataError> data_error;
};

using ValuePtr = std::shared_ptr<Value>;

// A reference that counts as holding the value.
class Held {
 public:
  Held() = default;
  explicit Held(ValuePtr value) : value_(std::move(value)) {
    if (value_) ++value_->holders;
  }
  Held(const Held& other) : Held(other.value_) {}
  Held(Held&& other) noexcept = default;
  Held& operator=(Held other) noexcept {
    value_.swap(other.value_);
    return *this;
  }
  ~Held() {
    if (value_) --value_->holders;
  }

  explicit operator bool() const { return value_ != nullptr; }
  Value* operator->() const { return value_.get(); }
  const ValuePtr& get() const { return value_; }

 private:
  ValuePtr value_;
};

}  // namespace torch_pjrt::trace
