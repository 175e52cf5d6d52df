// The tape: for each thread, the nodes that it has recorded since its last cut. One lock guards
// them and every storage. Nothing slow happens under that lock, and nothing that could call Python.
//
// An open recording never depends on another: before a thread reads what another has pending, or
// records an effect behind another's, that other recording is cut.
#pragma once

#include <functional>
#include <mutex>
#include <span>
#include <unordered_map>

#include "trace/length_limit.h"
#include "trace/recording.h"

namespace torch_pjrt::trace {

class Tape : public std::enable_shared_from_this<Tape> {
 public:
  // `submit` gets each recording that is cut. It runs under the lock, so cuts come in order.
  using Submit = std::function<void(Recording)>;
  explicit Tape(Submit submit) : submit_(std::move(submit)) {}
  // The tape of a capture, which has one recording and is never cut.
  Tape() = default;

  // Appends a node that reads `operands` and writes `results`, all of them non-empty and within
  // their storages. Returns how urgently the tape should be cut.
  Length record(const ir::PrimitivePtr& primitive, std::span<const Place> operands,
                std::span<const ir::Scalar> scalars, std::span<const Place> results);
  // Writes a value that is in the view's stored order.
  void write(const Place& place, const ir::Geometry& view, const ValuePtr& value);
  // Makes `to` start with the bytes of `from`, which is no larger, without copying them.
  void share(Storage& to, Storage& from);
  // Keeps XLA from moving later uses of the storage ahead, or merging them with earlier ones.
  void fence(Storage& storage);

  // Gives the storage a mark, which its later values keep. `ready`, if given, has the present bytes
  // and is divided so already.
  void mark(Storage& storage, const ir::PrimitivePtr& mark, const ValuePtr& ready = nullptr);
  void forget_mark(Storage& storage);
  ir::PrimitivePtr mark_of(Storage& storage);
  // For a capture's tape: what to read in the place of a storage of another tape.
  std::function<Storage&(Storage&)> stand_in_for;

  struct Contents {
    Held value;  // Absent if the storage was never written.
    bool pending;
    std::shared_ptr<const Type> type;
  };
  Contents contents_of(Storage& storage);
  // Whether the storage's value is computed, and is an array of bytes that fills it.
  bool holds_ready_bytes(Storage& storage);
  bool holds_lost_value(Storage& storage);

  enum class Scope : uint8_t {
    kOwn,      // The calling thread's recording.
    kSync,     // That, the one with effects, and those that their own threads will not launch.
    kEffects,  // The one with effects.
    kAll,
  };
  // Returns the bytes of all the results that were recorded, which bounds the memory they need.
  int64_t cut(Scope scope, const Cause& cause);
  void cut_recording_of(const UserThread& thread, const Cause& cause);
  void cut_recording_of(const Value& pending, const Cause& cause);
  // Takes the calling thread's recording off the tape, without submitting it.
  Recording take();
  // Gives the storages the values that they had before the changes of a cancelled recording.
  void undo(const Recording& cancelled);
  // Ends a capture. A storage that outlives it moves to the next tape that uses it, if it can.
  void retire(Recording recording);

  // The cut that the calling thread would make now, without making it. If `wanted` is given, its
  // outputs are what those storages hold, computed or not.
  Cut preview(const std::optional<std::vector<Storage*>>& wanted = std::nullopt);
  // These three are about the calling thread's recording.
  bool is_empty();
  int64_t result_bytes();
  // Notes an upload. Once those since the last look add up to `interval`, returns the bytes of the
  // inputs that only the recording keeps alive; else zero.
  int64_t dead_bytes_before_upload(int64_t bytes, int64_t interval);
  // Zero without a pending effect; else a number that changes whenever anything is recorded.
  uint64_t progress_with_effect();

 private:
  friend class Storage;
  struct Source {
    ir::Ref ref;
    int64_t offset;
  };
  // A recording that is still being made.
  struct Open {
    Recording recording;
    uint64_t number;
    std::vector<ValuePtr> inputs;
    // The inputs whose `ref` belongs to another open recording.
    std::unordered_map<const Value*, ir::Ref> shared_inputs;
    LengthLimit limit;
    bool has_effect = false;
    int64_t result_bytes = 0;
    int64_t uploaded_bytes = 0;
    // When the first node was recorded.
    int64_t start;
  };

  // Takes the lock for the calling thread, after finding its line if need be.
  std::unique_lock<std::mutex> begin_call(bool needs_site = true);

  // tape_storages.cpp: reading and writing storages.
  void claim(Storage& storage);
  void adopt(Storage& storage, const Recording& origin);
  void note_sharing(Storage& storage, bool is_copy);
  Source locate(const Place& place, const ir::Geometry& view);
  void store(const Place& place, const ir::Geometry& view, const ValuePtr& value);
  void replace(Storage& storage, const ValuePtr& value);
  void replace_unmarked(Storage& storage, const ValuePtr& value);
  Storage& readable(Storage& storage) const;
  void add_piece(Storage& storage, int64_t begin, const ValuePtr& value);
  void put_piece(Storage& storage, int64_t begin, const ValuePtr& value);
  void drop_pieces(Storage& storage);
  void forget_pieces(Storage& storage);
  void join(Storage& storage);
  void join_own();
  void update(const Place& place, const ir::Geometry& view, const ValuePtr& value);
  const ValuePtr& defined(Storage& storage, DType dtype);
  void log_change(Storage& storage, std::optional<int64_t> piece, const ValuePtr& old);
  static const StorageLink& link_to(Storage& storage);

  // tape.cpp: the recordings.
  Open& own();
  Open* maker_of(const Value& value) const;
  ir::Ref ref_of(const ValuePtr& value);
  // Returns the first result. It may be invalidated by the next call.
  const ValuePtr* append(const ir::PrimitivePtr& primitive, std::span<const Source> operands,
                         std::span<const ir::Scalar> scalars);
  static void list_inputs_and_outputs(const Open& open, Cut& cut);
  Recording close(Open& open);
  int64_t cut_if(const std::function<bool(const Open&)>& is_chosen, const Cause& cause);

  Submit submit_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Open>> open_;
  std::vector<Storage*> in_pieces_;
  uint64_t recorded_ = 0;
  // The length of the last recording, which the next is likely to have too.
  size_t usual_nodes_ = 0;
  // What a capture recorded, once it has ended.
  std::optional<Recording> retired_;

  // The thread that holds the lock, its recording if it has one, and its line of the user's code.
  const UserThreadPtr* thread_ = nullptr;
  Open* own_ = nullptr;
  const Site* site_ = nullptr;

  // Kept between calls to spare the allocations.
  std::vector<Source> sources_;
  std::vector<ir::Ref> refs_;
  std::vector<ir::Scalar> scalars_;
};

}  // namespace torch_pjrt::trace
