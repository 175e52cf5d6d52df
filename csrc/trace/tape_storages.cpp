// The part of Tape that turns reads and writes of storages into nodes.
#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/metrics.h"
#include "base/process.h"
#include "ir/storage_primitives.h"
#include "trace/tape.h"

namespace torch_pjrt::trace {
namespace {

Counter& storages_made = counter("CreateXlaTensor");
Counter& storages_freed = counter("DestroyXlaTensor");

using Pieces = std::map<int64_t, Held>;

int64_t end_of(Pieces::const_iterator piece) { return piece->first + piece->second->type->bytes(); }

// The pieces that share a byte with [begin, end).
std::pair<Pieces::iterator, Pieces::iterator> overlapping(Pieces& pieces, int64_t begin,
                                                          int64_t end) {
  auto first = pieces.lower_bound(begin);
  if (first != pieces.begin() && end_of(std::prev(first)) > begin) --first;
  return {first, pieces.lower_bound(end)};
}

}  // namespace

Storage::Storage(int64_t bytes, Tape& tape)
    : bytes_(bytes), tape_(&tape), kept_tape_(tape.weak_from_this().lock()) {
  storages_made.fetch_add(1, std::memory_order_relaxed);
}

Storage::~Storage() {
  storages_freed.fetch_add(1, std::memory_order_relaxed);
  if (!link_ || is_forked_child()) return;
  Tape& tape = *tape_;
  std::scoped_lock lock(tape.mutex_);
  *link_ = nullptr;
  tape.forget_pieces(*this);
}

void Tape::write(const Place& place, const ir::Geometry& view, const ValuePtr& value) {
  const auto lock = begin_call();
  claim(*place.storage);
  store(place, view, value);
}

Storage& Tape::readable(Storage& storage) const {
  return stand_in_for && storage.tape_ != this ? stand_in_for(storage) : storage;
}

void Tape::share(Storage& to, Storage& source) {
  Storage& from = readable(source);
  const auto lock = begin_call();
  claim(to);
  claim(from);
  join(from);
  if (&to == &from || !from.value_) return;
  // A copy of a marked storage is marked alike, and its value needs no node for that.
  const bool takes_mark =
      from.mark_ && to.bytes_ == from.bytes_ && (!to.mark_ || to.mark_ == from.mark_);
  if (takes_mark) to.mark_.reset();
  store({&to, 0}, ir::Geometry::contiguous(*from.value_->type), from.value_.get());
  if (takes_mark) to.mark_ = from.mark_;
  if (site_ == nullptr || to.value_.get() != from.value_.get()) return;
  note_sharing(to, true);
  if (!from.sharing_ || !from.sharing_->is_copy) note_sharing(from, false);
}

void Tape::fence(Storage& storage) {
  const auto lock = begin_call();
  claim(storage);
  join(storage);
  if (!storage.value_) return;
  const std::array source = {Source{ref_of(storage.value_.get()), 0}};
  replace(storage, *append(ir::fence_primitive(*storage.value_->type), source, {}));
}

void Tape::mark(Storage& storage, const ir::PrimitivePtr& mark, const ValuePtr& ready) {
  const auto lock = begin_call();
  claim(storage);
  join(storage);
  if (storage.mark_ == mark) return;
  storage.mark_.reset();
  const ValuePtr value = ready ? ready : defined(storage, mark->results[0].dtype);
  storage.mark_ = mark;
  replace(storage, value);
}

void Tape::forget_mark(Storage& storage) {
  std::scoped_lock lock(mutex_);
  storage.mark_.reset();
}

ir::PrimitivePtr Tape::mark_of(Storage& storage) {
  std::scoped_lock lock(mutex_);
  return storage.tape_ == this ? storage.mark_ : nullptr;
}

Tape::Contents Tape::contents_of(Storage& source) {
  Storage& storage = readable(source);
  const auto lock = begin_call(false);
  claim(storage);
  join(storage);
  if (!storage.value_) return {};
  return {storage.value_, maker_of(*storage.value_.get()) != nullptr, storage.value_->type};
}

bool Tape::holds_ready_bytes(Storage& storage) {
  std::scoped_lock lock(mutex_);
  const Held& value = storage.value_;
  return storage.tape_ == this && storage.pieces_.empty() && value && value->settled &&
         !value->error && value->type->dtype == DType::kU8 &&
         value->type->bytes() == storage.bytes_;
}

bool Tape::holds_lost_value(Storage& storage) {
  std::scoped_lock lock(mutex_);
  const Held& value = storage.value_;
  return storage.tape_ == this && value && value->settled && value->is_lost;
}

void Tape::undo(const Recording& cancelled) {
  const auto lock = begin_call(false);
  for (const Recording::Change& change : std::views::reverse(cancelled.changes)) {
    Storage* storage = *change.storage;
    if (storage == nullptr) continue;
    if (!change.piece) {
      storage->value_ = Held(change.old);
    } else if (change.old) {
      put_piece(*storage, *change.piece, change.old);
    } else if (storage->pieces_.size() == 1 && storage->pieces_.contains(*change.piece)) {
      forget_pieces(*storage);
    } else {
      storage->pieces_.erase(*change.piece);
    }
  }
}

// Throws unless the storage is this tape's, or can become so.
void Tape::claim(Storage& storage) {
  Tape& origin = *storage.tape_;
  if (&origin == this) return;
  if (submit_ && !origin.submit_) {
    std::scoped_lock lock(origin.mutex_);
    if (origin.retired_) return adopt(storage, *origin.retired_);
  }
  throw std::runtime_error("a tensor was used both inside and outside a graph being compiled");
}

// Records again the nodes of a finished capture that make the storage's value.
void Tape::adopt(Storage& storage, const Recording& origin) {
  const ir::Graph& graph = origin.whole.graph;
  const auto output =
      std::ranges::find(origin.whole.outputs, storage.value_.get(), &Cut::Output::value);
  std::vector<bool> live(graph.nodes.size());
  bool is_repeatable = !storage.value_ || storage.value_->settled;
  if (output != origin.whole.outputs.end()) {
    graph.mark_live({&output->ref, 1}, live);
    is_repeatable = true;
  }
  const auto is_argument = [&](ir::Ref ref) {
    return ir::is_input(ref) && !origin.whole.inputs[~ref].value->settled;
  };
  const auto is_parameter = [](const ir::Scalar& scalar) { return scalar.parameter.has_value(); };
  for (size_t i = 0; i < live.size(); ++i) {
    const ir::Node& node = graph.nodes[i];
    if (!live[i]) continue;
    is_repeatable = is_repeatable && !node.primitive->has_effect() &&
                    std::ranges::none_of(graph.operands_of(node), is_argument) &&
                    std::ranges::none_of(graph.scalars_of(node), is_parameter);
  }
  if (!is_repeatable) {
    throw std::runtime_error(
        "this tensor was made while a graph was being compiled, from the graph's arguments, random "
        "numbers or a collective, so it has no value outside: return it from the compiled "
        "function");
  }
  std::vector<ValuePtr> made(graph.result_count);
  for (size_t i = 0; i < live.size(); ++i) {
    const ir::Node& node = graph.nodes[i];
    if (!live[i]) continue;
    const std::span<const ir::Scalar> scalars = graph.scalars_of(node);
    std::vector<Source> sources;
    for (ir::Ref ref : graph.operands_of(node)) {
      const ValuePtr& value = ir::is_input(ref) ? origin.whole.inputs[~ref].value : made[ref];
      sources.push_back({ref_of(value), scalars[sources.size()].bits});
    }
    std::copy_n(append(node.primitive, sources, scalars.subspan(sources.size())),
                node.primitive->results.size(), made.begin() + node.first_result);
  }
  if (output != origin.whole.outputs.end()) storage.value_ = Held(made[output->ref]);
  storage.tape_ = this;
}

void Tape::note_sharing(Storage& storage, bool is_copy) {
  if (!submit_) return;  // A capture's constants are shared with other tapes, under other locks.
  storage.sharing_ = std::make_shared<const Sharing>(Sharing{site_, is_copy});
  std::erase_if(storage.value_->sharings, [](const auto& noted) { return noted.expired(); });
  storage.value_->sharings.emplace_back(storage.sharing_);
}

Tape::Source Tape::locate(const Place& place, const ir::Geometry& view) {
  Storage& storage = *place.storage;
  if (!storage.pieces_.empty()) {
    const int64_t size = size_of(view.dtype);
    const int64_t begin = place.offset * size;
    const auto [first, last] = overlapping(storage.pieces_, begin, begin + view.extent);
    if (first != last) {
      const int64_t inset = begin - first->first;
      if (inset >= 0 && inset % size == 0 && begin + view.extent <= end_of(first)) {
        return {ref_of(first->second.get()), inset / size};
      }
      join(storage);
    }
  }
  return {ref_of(defined(storage, view.dtype)), place.offset};
}

void Tape::store(const Place& place, const ir::Geometry& view, const ValuePtr& value) {
  Storage& storage = *place.storage;
  if (!view.dense) {
    join(storage);
    update(place, view, value);
  } else if (view.extent == storage.bytes_) {
    drop_pieces(storage);
    replace(storage, value);
  } else {
    add_piece(storage, place.offset * size_of(view.dtype), value);
  }
}

void Tape::replace(Storage& storage, const ValuePtr& value) {
  const ir::PrimitivePtr& mark = storage.mark_;
  if (!mark) return replace_unmarked(storage, value);
  const Type& type = mark->results[0].stored;
  if (value->settled && *value->type == type && value->buffer.sharding() == mark->sharding)
    return replace_unmarked(storage, value);
  const std::array source = {Source{ref_of(value), 0}};
  const ValuePtr marked = *append(mark, source, {});
  const std::shared_ptr<const Type> own_type = marked->type;
  replace_unmarked(storage, marked);
  marked->type = own_type;  // The sharding is of these axes.
}

void Tape::replace_unmarked(Storage& storage, const ValuePtr& value) {
  const ValuePtr& old = storage.value_.get();
  if (old || storage.link_) log_change(storage, std::nullopt, old);
  if (old && own_ != nullptr && maker_of(*value) == own_ && value->predecessor == ir::kNoRef) {
    value->predecessor = maker_of(*old) == own_ ? old->predecessor : ref_of(old);
    // Readers reshape anyway, and only a buffer of the same shape can be reused.
    if (old->type->dtype == value->type->dtype) value->type = old->type;
  }
  storage.value_ = Held(value);
  storage.sharing_.reset();
}

void Tape::add_piece(Storage& storage, int64_t begin, const ValuePtr& value) {
  const int64_t end = begin + value->type->bytes();
  const auto [first, last] = overlapping(storage.pieces_, begin, end);
  if (first != last && (first->first < begin || end_of(std::prev(last)) > end)) {
    join(storage);
  } else {
    for (const auto& [start, piece] : std::ranges::subrange(first, last))
      log_change(storage, start, piece.get());
  }
  log_change(storage, begin, nullptr);
  put_piece(storage, begin, value);
}

// Any piece that it overlaps is dropped.
void Tape::put_piece(Storage& storage, int64_t begin, const ValuePtr& value) {
  if (storage.pieces_.empty()) {
    link_to(storage);
    storage.writer_of_pieces_ = thread_->get();
    in_pieces_.push_back(&storage);
  }
  const auto [first, last] = overlapping(storage.pieces_, begin, begin + value->type->bytes());
  storage.pieces_.erase(first, last);
  storage.pieces_.emplace(begin, Held(value));
}

void Tape::drop_pieces(Storage& storage) {
  for (const auto& [begin, piece] : storage.pieces_) log_change(storage, begin, piece.get());
  forget_pieces(storage);
}

void Tape::forget_pieces(Storage& storage) {
  if (storage.pieces_.empty()) return;
  storage.pieces_.clear();
  in_pieces_.erase(std::prev(std::find(in_pieces_.rbegin(), in_pieces_.rend(), &storage).base()));
}

void Tape::join(Storage& storage) {
  if (storage.pieces_.empty()) return;
  int64_t covered = 0;
  for (const auto& [begin, piece] : storage.pieces_) covered += piece->type->bytes();
  if (covered == storage.bytes_) {
    std::vector<Type> types;
    std::vector<Source> sources;
    for (const auto& [begin, piece] : storage.pieces_) {
      types.push_back(*piece->type);
      sources.push_back({ref_of(piece.get()), 0});
    }
    replace(storage, *append(ir::join_primitive(types), sources, {}));
  } else {
    for (const auto& [begin, piece] : storage.pieces_) {
      const Type& type = *piece->type;
      update({&storage, begin / size_of(type.dtype)},
             ir::Geometry::contiguous({type.dtype, {type.numel()}}), piece.get());
    }
  }
  drop_pieces(storage);
}

void Tape::join_own() {
  for (size_t i = in_pieces_.size(); i-- > 0;) {
    if (!submit_ || in_pieces_[i]->writer_of_pieces_ == thread_->get()) join(*in_pieces_[i]);
  }
}

void Tape::update(const Place& place, const ir::Geometry& view, const ValuePtr& value) {
  const ValuePtr& whole = defined(*place.storage, view.dtype);
  const std::array sources = {Source{ref_of(whole), 0}, Source{ref_of(value), 0}};
  const std::array offset = {ir::Scalar{.bits = place.offset}};
  replace(*place.storage, *append(ir::update_primitive(*whole->type, view), sources, offset));
}

const ValuePtr& Tape::defined(Storage& storage, DType dtype) {
  if (!storage.value_) {
    if (storage.bytes_ % size_of(dtype) != 0) dtype = DType::kU8;
    const Type type{dtype, {storage.bytes_ / size_of(dtype)}};
    replace(storage, *append(ir::zeros_primitive(type), {}, {}));
  }
  return storage.value_.get();
}

// A change before a thread's first node cannot be cancelled, and neither can a capture's.
void Tape::log_change(Storage& storage, std::optional<int64_t> piece, const ValuePtr& old) {
  if (own_ == nullptr || !submit_) return;
  const ir::Ref ref = old ? ref_of(old) : ir::kNoRef;
  own_->recording.changes.push_back({link_to(storage), own_->recording.size(), piece, old, ref});
}

const StorageLink& Tape::link_to(Storage& storage) {
  if (!storage.link_) storage.link_ = std::make_shared<std::atomic<Storage*>>(&storage);
  return storage.link_;
}

}  // namespace torch_pjrt::trace
