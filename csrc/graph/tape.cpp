#include "graph/tape.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/process.h"
#include "base/timeline.h"
#include "graph/metrics.h"
#include "graph/modes.h"
#include "graph/storage_templates.h"

namespace torch_pjrt::graph {
namespace {

Counter& storages_made = counter("CreateXlaTensor");
Counter& storages_freed = counter("DestroyXlaTensor");

uint64_t next_tape_number() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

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

Storage::Storage(int64_t bytes, Tape& tape) : bytes_(bytes), tape_(&tape) {
  storages_made.fetch_add(1, std::memory_order_relaxed);
}

Storage::~Storage() {
  storages_freed.fetch_add(1, std::memory_order_relaxed);
  if (!has_pieces_ || is_forked_child()) return;
  std::scoped_lock lock(tape_->mutex_);
  tape_->drop_pieces(*this);
}

Tape::Tape() : number_(next_tape_number()) {}

Length Tape::record(const TemplatePtr& pattern, std::span<const Place> operands,
                    std::span<const Scalar> scalars, std::span<const Place> results) {
  for (const Place& place : operands) check_own(*place.storage);
  for (const Place& place : results) check_own(*place.storage);
  const auto lock = begin_call();
  sources_.clear();
  for (size_t i = 0; i < operands.size(); ++i) {
    sources_.push_back(locate(operands[i], pattern->operands[i]));
  }
  const Ref first = append(pattern, sources_, scalars);
  for (size_t i = 0; i < results.size(); ++i) {
    const ValuePtr result = results_[first + i];  // A copy, since storing may append.
    store(results[i], pattern->results[i], result);
  }
  if (is_eager.load(std::memory_order_relaxed)) return Length::kCutNow;
  return limit_.advance(pattern->id, pattern->length);
}

void Tape::write(const Place& place, const Geometry& view, const ValuePtr& value) {
  check_own(*place.storage);
  const auto lock = begin_call();
  store(place, view, value);
}

void Tape::share(Storage& to, Storage& from) {
  check_own(to);
  check_own(from);
  const auto lock = begin_call();
  join(from);
  if (&to == &from || !from.value_) return;
  store({&to, 0}, Geometry::contiguous(*from.value_->type), from.value_.get());
  if (site_ == nullptr || to.value_.get() != from.value_.get()) return;
  note_sharing(to, true);
  if (!from.sharing_ || !from.sharing_->is_copy) note_sharing(from, false);
}

void Tape::fence(Storage& storage) {
  check_own(storage);
  const auto lock = begin_call();
  join(storage);
  if (!storage.value_) return;
  const std::array source = {Source{ref_of(storage.value_.get()), 0}};
  replace(storage, results_[append(fence_template(*storage.value_->type), source, {})]);
}

Tape::Contents Tape::contents_of(Storage& storage) {
  check_own(storage);
  std::scoped_lock lock(mutex_);
  join(storage);
  return {storage.value_, storage.value_ && is_pending(*storage.value_.get())};
}

bool Tape::holds_ready_bytes(Storage& storage) {
  std::scoped_lock lock(mutex_);
  const Held& value = storage.value_;
  return storage.tape_ == this && storage.pieces_.empty() && value && value->settled &&
         !value->error && value->type->dtype == DType::kU8 &&
         value->type->bytes() == storage.bytes_;
}

void Tape::cut(const std::function<void(Cut)>& take) {
  std::scoped_lock lock(mutex_);
  while (!in_pieces_.empty()) join(*in_pieces_.back());
  if (graph_.nodes.empty()) return;
  if (Listener<Span>::any()) add_span(Row::kRecording, "xla: record", start_);
  Cut cut = cut_of(std::exchange(graph_, {}), inputs_, results_);
  graph_.nodes.reserve(cut.graph.nodes.size());  // The next step is likely to be the same.
  graph_.operands.reserve(cut.graph.operands.size());
  graph_.scalars.reserve(cut.graph.scalars.size());
  inputs_.clear();
  results_.clear();
  has_effect_ = false;
  limit_ = {};
  number_ = next_tape_number();
  take(std::move(cut));
}

Cut Tape::preview(const std::optional<std::vector<Storage*>>& wanted) {
  for (const Storage* storage : wanted.value_or(std::vector<Storage*>())) check_own(*storage);
  std::scoped_lock lock(mutex_);
  while (!in_pieces_.empty()) join(*in_pieces_.back());
  std::vector<ValuePtr> inputs = inputs_;
  std::vector<ValuePtr> results = results_;
  Cut cut = cut_of(graph_, inputs, results);
  if (!wanted) return cut;
  cut.outputs.clear();
  std::map<const Value*, Ref> added_inputs;
  for (const Storage* storage : *wanted) {
    if (!storage->value_) continue;
    const ValuePtr& value = storage->value_.get();
    Ref ref = value->ref;
    if (value->tape != number_) {
      const auto [added, is_new] = added_inputs.try_emplace(value.get(), ~std::ssize(cut.inputs));
      if (is_new) cut.inputs.push_back({value, false});
      ref = added->second;
    }
    cut.outputs.push_back({value, ref, kNoRef});
  }
  return cut;
}

bool Tape::is_empty() {
  std::scoped_lock lock(mutex_);
  return graph_.nodes.empty() && in_pieces_.empty();
}

uint64_t Tape::progress_with_effect() {
  std::scoped_lock lock(mutex_);
  return has_effect_ ? recorded_ : 0;
}

Cut Tape::cut_of(Graph graph, std::span<ValuePtr> inputs, std::span<ValuePtr> results) {
  Cut cut{.graph = std::move(graph)};
  cut.inputs.reserve(inputs.size());
  for (ValuePtr& value : inputs) {
    const int holders = value->holders;
    Cut::Input input{.value = std::move(value), .donatable = holders == 0, .holders = holders};
    for (const std::weak_ptr<const Sharing>& noted : input.value->sharings) {
      if (const auto sharing = noted.lock()) input.sharings.push_back(*sharing);
    }
    cut.inputs.push_back(std::move(input));
  }
  for (ValuePtr& result : results) {
    if (result->holders == 0) continue;
    const Value& value = *result;
    cut.outputs.push_back({std::move(result), value.ref, value.predecessor});
  }
  return cut;
}

void Tape::note_sharing(Storage& storage, bool is_copy) {
  storage.sharing_ = std::make_shared<const Sharing>(Sharing{site_, is_copy});
  std::erase_if(storage.value_->sharings, [](const auto& noted) { return noted.expired(); });
  storage.value_->sharings.emplace_back(storage.sharing_);
}

std::unique_lock<std::mutex> Tape::begin_call() {
  const Site* site = SiteTracking::here();
  std::unique_lock lock(mutex_);
  site_ = site;
  return lock;
}

void Tape::check_own(const Storage& storage) const {
  if (storage.tape_ != this) {
    throw std::runtime_error("a tensor was used both inside and outside a graph being compiled");
  }
}

bool Tape::is_pending(const Value& value) const {
  return value.tape == number_ && !is_input(value.ref);
}

Ref Tape::ref_of(const ValuePtr& value) {
  if (value->tape != number_) {
    value->tape = number_;
    value->ref = ~static_cast<Ref>(inputs_.size());
    inputs_.push_back(value);
  }
  return value->ref;
}

Tape::Source Tape::locate(const Place& place, const Geometry& view) {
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

void Tape::store(const Place& place, const Geometry& view, const ValuePtr& value) {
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
  if (storage.value_ && is_pending(*value) && value->predecessor == kNoRef) {
    const ValuePtr& old = storage.value_.get();
    value->predecessor = is_pending(*old) ? old->predecessor : ref_of(old);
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
    storage.pieces_.erase(first, last);
  }
  storage.pieces_.emplace(begin, Held(value));
  if (!storage.has_pieces_.exchange(true)) in_pieces_.push_back(&storage);
}

void Tape::drop_pieces(Storage& storage) {
  if (storage.pieces_.empty()) return;
  storage.pieces_.clear();
  in_pieces_.erase(std::prev(std::find(in_pieces_.rbegin(), in_pieces_.rend(), &storage).base()));
  storage.has_pieces_ = false;  // Last: from here on another thread may destroy the storage.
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
    replace(storage, results_[append(join_template(types), sources, {})]);
  } else {
    for (const auto& [begin, piece] : storage.pieces_) {
      const Type& type = *piece->type;
      update({&storage, begin / size_of(type.dtype)},
             Geometry::contiguous({type.dtype, {type.numel()}}), piece.get());
    }
  }
  drop_pieces(storage);
}

void Tape::update(const Place& place, const Geometry& view, const ValuePtr& value) {
  const ValuePtr& whole = defined(*place.storage, view.dtype);
  const std::array sources = {Source{ref_of(whole), 0}, Source{ref_of(value), 0}};
  const std::array offset = {Scalar{.bits = place.offset}};
  replace(*place.storage, results_[append(update_template(*whole->type, view), sources, offset)]);
}

const ValuePtr& Tape::defined(Storage& storage, DType dtype) {
  if (!storage.value_) {
    if (storage.bytes_ % size_of(dtype) != 0) dtype = DType::kU8;
    const Type type{dtype, {storage.bytes_ / size_of(dtype)}};
    replace(storage, results_[append(zeros_template(type), {}, {})]);
  }
  return storage.value_.get();
}

Ref Tape::append(const TemplatePtr& pattern, std::span<const Source> operands,
                 std::span<const Scalar> scalars) {
  refs_.clear();
  scalars_.clear();
  for (const Source& source : operands) {
    refs_.push_back(source.ref);
    scalars_.push_back({.bits = source.offset});
  }
  scalars_.insert(scalars_.end(), scalars.begin(), scalars.end());
  if (graph_.nodes.empty()) start_ = timeline_now();
  const Ref first = graph_.append(pattern, refs_, scalars_, site_);
  for (const Geometry& result : pattern->results) {
    auto value = std::make_shared<Value>(std::shared_ptr<const Type>(pattern, &result.stored));
    value->tape = number_;
    value->ref = static_cast<Ref>(results_.size());
    results_.push_back(std::move(value));
  }
  has_effect_ = has_effect_ || pattern->abandon;
  ++recorded_;
  return first;
}

}  // namespace torch_pjrt::graph
