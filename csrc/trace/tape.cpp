#include "trace/tape.h"

#include <algorithm>
#include <utility>

#include "base/timeline.h"
#include "trace/modes.h"

namespace torch_pjrt::trace {
namespace {

uint64_t next_recording_number() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

}  // namespace

Length Tape::record(const ir::PrimitivePtr& primitive, std::span<const Place> operands,
                    std::span<const ir::Scalar> scalars, std::span<const Place> results) {
  std::vector<Place> stand_ins;
  if (stand_in_for) {
    for (const Place& place : operands)
      stand_ins.push_back({&readable(*place.storage), place.offset});
    operands = stand_ins;
  }
  const auto lock = begin_call();
  for (const Place& place : operands) claim(*place.storage);
  for (const Place& place : results) claim(*place.storage);
  sources_.clear();
  for (size_t i = 0; i < operands.size(); ++i) {
    sources_.push_back(locate(operands[i], primitive->operands[i]));
  }
  const ir::Ref first = own().recording.whole.graph.result_count;
  append(primitive, sources_, scalars);
  for (size_t i = 0; i < results.size(); ++i) {
    const ValuePtr result = own_->recording.results[first + i];  // A copy: storing may append.
    store(results[i], primitive->results[i], result);
  }
  if (is_eager(**thread_)) return Length::kCutNow;
  return own_->limit.advance(primitive->fingerprint, primitive->length);
}

int64_t Tape::cut(Scope scope, const Cause& cause) {
  const auto lock = begin_call(false);
  UserThread& caller = **thread_;
  if (scope != Scope::kEffects) {
    join_own();
    caller.has_launched = true;
  }
  const auto is_chosen = [&](const Open& open) {
    if (scope == Scope::kEffects) return open.has_effect;
    if (scope == Scope::kAll || &open == own_) return true;
    const UserThread& other = *open.recording.thread;
    return scope == Scope::kSync &&
           (open.has_effect || other.has_ended || (caller.is_main && !other.has_launched));
  };
  if (scope == Scope::kEffects && own_ != nullptr && own_->has_effect) join_own();
  return cut_if(is_chosen, cause);
}

void Tape::cut_recording_of(const UserThread& thread, const Cause& cause) {
  const auto lock = begin_call(false);
  cut_if([&](const Open& open) { return open.recording.thread.get() == &thread; }, cause);
}

void Tape::cut_recording_of(const Value& pending, const Cause& cause) {
  const auto lock = begin_call(false);
  if (own_ != nullptr && maker_of(pending) == own_) {
    join_own();
    (*thread_)->has_launched = true;
  }
  cut_if([maker = maker_of(pending)](const Open& open) { return &open == maker; }, cause);
}

Recording Tape::take() {
  const auto lock = begin_call(false);
  join_own();
  return own_ != nullptr ? close(*own_) : Recording();
}

void Tape::retire(Recording recording) {
  std::scoped_lock lock(mutex_);
  retired_ = std::move(recording);
}

Cut Tape::preview(const std::optional<std::vector<Storage*>>& wanted) {
  const auto lock = begin_call(false);
  const std::vector<Storage*> storages = wanted.value_or(std::vector<Storage*>());
  for (Storage* storage : storages) {
    claim(*storage);
    join(*storage);
  }
  join_own();
  Cut cut;
  if (own_ != nullptr) {
    cut.graph = own_->recording.whole.graph;
    list_inputs_and_outputs(*own_, cut);
  }
  if (!wanted) return cut;
  cut.outputs.clear();
  for (const Storage* storage : storages) {
    if (!storage->value_) continue;
    const ValuePtr& value = storage->value_.get();
    if (own_ != nullptr && maker_of(*value) == own_) {
      cut.outputs.push_back({value, value->ref, ir::kNoRef});
      continue;
    }
    const auto index =
        std::ranges::find(cut.inputs, value, &Cut::Input::value) - cut.inputs.begin();
    if (index == std::ssize(cut.inputs)) cut.inputs.push_back({value, false});
    cut.outputs.push_back({value, ~static_cast<ir::Ref>(index), ir::kNoRef});
  }
  return cut;
}

bool Tape::is_empty() {
  const auto lock = begin_call(false);
  return own_ == nullptr &&
         std::ranges::count(in_pieces_, thread_->get(), &Storage::writer_of_pieces_) == 0;
}

int64_t Tape::result_bytes() {
  const auto lock = begin_call(false);
  return own_ != nullptr ? own_->result_bytes : 0;
}

int64_t Tape::dead_bytes_before_upload(int64_t bytes, int64_t interval) {
  const auto lock = begin_call(false);
  if (own_ == nullptr) return 0;
  own_->uploaded_bytes += bytes;
  if (own_->uploaded_bytes < interval) return 0;
  own_->uploaded_bytes = 0;
  int64_t dead = 0;
  for (const ValuePtr& input : own_->inputs) dead += input->holders == 0 ? input->type->bytes() : 0;
  return dead;
}

uint64_t Tape::progress_with_effect() {
  std::scoped_lock lock(mutex_);
  return std::ranges::any_of(open_, &Open::has_effect) ? recorded_ : 0;
}

std::unique_lock<std::mutex> Tape::begin_call(bool needs_site) {
  const Site* site = needs_site ? SiteTracking::here() : nullptr;
  const UserThreadPtr& thread = UserThread::current();
  std::unique_lock lock(mutex_);
  site_ = site;
  thread_ = &thread;
  const auto found = std::ranges::find_if(
      open_, [&](const auto& open) { return !submit_ || open->recording.thread == thread; });
  own_ = found != open_.end() ? found->get() : nullptr;
  return lock;
}

Tape::Open& Tape::own() {
  if (own_ != nullptr) return *own_;
  own_ = open_.emplace_back(new Open{.number = next_recording_number(), .start = timeline_now()})
             .get();
  own_->recording.thread = *thread_;
  // Most nodes have at most two operands, and one scalar of their own.
  ir::Graph& graph = own_->recording.whole.graph;
  graph.nodes.reserve(usual_nodes_);
  graph.operands.reserve(2 * usual_nodes_);
  graph.scalars.reserve(3 * usual_nodes_);
  own_->inputs.reserve(usual_nodes_);
  own_->recording.results.reserve(usual_nodes_);
  return *own_;
}

Tape::Open* Tape::maker_of(const Value& value) const {
  for (const std::unique_ptr<Open>& open : open_) {
    if (value.recording == open->number) return ir::is_input(value.ref) ? nullptr : open.get();
  }
  return nullptr;
}

ir::Ref Tape::ref_of(const ValuePtr& value) {
  Open& open = own();
  if (value->recording == open.number) return value->ref;
  if (const Open* maker = maker_of(*value)) {
    cut_if([maker](const Open& each) { return &each == maker; },
           {Cause::kRead, "another thread used one of its tensors", site_});
  }
  const auto shared = open.shared_inputs.find(value.get());
  if (shared != open.shared_inputs.end()) return shared->second;
  const ir::Ref ref = ~static_cast<ir::Ref>(open.inputs.size());
  open.inputs.push_back(value);
  if (value->readers++ == 0) {
    value->recording = open.number;
    value->ref = ref;
  } else {
    open.shared_inputs[value.get()] = ref;
  }
  return ref;
}

const ValuePtr* Tape::append(const ir::PrimitivePtr& primitive, std::span<const Source> operands,
                             std::span<const ir::Scalar> scalars) {
  Open& open = own();
  if (primitive->has_effect() && !open.has_effect) {
    cut_if(&Open::has_effect, {Cause::kPeers, "another thread called a collective", site_});
    open.has_effect = true;
  }
  refs_.clear();
  scalars_.clear();
  for (const Source& source : operands) {
    refs_.push_back(source.ref);
    scalars_.push_back({.bits = source.offset});
  }
  scalars_.insert(scalars_.end(), scalars.begin(), scalars.end());
  Recording& recording = open.recording;
  const ir::Ref first = recording.whole.graph.append(primitive, refs_, scalars_, site_);
  for (const ir::Geometry& result : primitive->results) {
    auto value = std::make_shared<Value>(std::shared_ptr<const Type>(primitive, &result.stored));
    value->recording.store(open.number, std::memory_order_relaxed);
    value->ref = static_cast<ir::Ref>(recording.results.size());
    recording.results.push_back(std::move(value));
    open.result_bytes += result.extent;
  }
  open.result_bytes += primitive->inner_bytes;
  if (const int64_t id = (*thread_)->transaction; id != 0) {
    if (recording.transactions.empty() || recording.transactions.back().id != id)
      recording.transactions.push_back({id, recording.size() - 1});
    recording.transactions.back().end = recording.size();
  }
  ++recorded_;
  return recording.results.data() + first;
}

void Tape::list_inputs_and_outputs(const Open& open, Cut& cut) {
  cut.inputs.reserve(open.inputs.size());
  for (const ValuePtr& value : open.inputs) {
    const int holders = value->holders + value->readers - 1;
    Cut::Input input{.value = value, .donatable = holders == 0, .holders = holders};
    for (const std::weak_ptr<const Sharing>& noted : value->sharings) {
      if (const auto sharing = noted.lock()) input.sharings.push_back(*sharing);
    }
    cut.inputs.push_back(std::move(input));
  }
  for (const ValuePtr& result : open.recording.results) {
    if (result->holders != 0) cut.outputs.push_back({result, result->ref, result->predecessor});
  }
}

Recording Tape::close(Open& open) {
  if (submit_ && Listener<Span>::any()) add_span(Row::kRecording, "xla: record", open.start);
  list_inputs_and_outputs(open, open.recording.whole);
  for (const ValuePtr& input : open.inputs) --input->readers;
  Recording recording = std::move(open.recording);
  usual_nodes_ = std::max<size_t>(recording.size(), 32);
  if (own_ == &open) own_ = nullptr;
  std::erase_if(open_, [closed = &open](const auto& each) { return each.get() == closed; });
  return recording;
}

int64_t Tape::cut_if(const std::function<bool(const Open&)>& is_chosen, const Cause& cause) {
  std::vector<Open*> chosen;
  for (const std::unique_ptr<Open>& open : open_) {
    if (is_chosen(*open)) chosen.push_back(open.get());
  }
  int64_t bytes = 0;
  for (Open* open : chosen) {
    bytes += open->result_bytes;
    Recording recording = close(*open);
    recording.whole.cause = cause;
    recording.launched_by = *thread_;
    submit_(std::move(recording));
  }
  return bytes;
}

}  // namespace torch_pjrt::trace
