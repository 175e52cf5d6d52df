#include "transport/messenger.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace torch_pjrt::transport {
namespace {

constexpr int kNoticeTag = 0;
constexpr int kLargeMessageTag = 1;
// A reason or a message up to this size travels with its notice.
constexpr size_t kTextBytes = size_t{16} << 10;
// With more than this waiting for the program, senders are kept waiting.
constexpr size_t kMostArrivedBytes = size_t{1} << 30;
constexpr std::chrono::seconds kPatience(1);

size_t weight_of(const Envelope& envelope) { return sizeof(Envelope) + envelope.bytes(); }

}  // namespace

struct Messenger::Notice {
  enum class Type : uint8_t { kMessage, kReceipt, kProbe, kQuestion, kAnswer, kAbort, kGoodbye };

  Envelope envelope;
  Type type;
  Status status;
  int64_t completed;
  size_t text_bytes;
};

struct Messenger::Parcel {
  int64_t peer;
  size_t weight;
  std::vector<std::byte> frame;
  std::optional<Message> large;
  std::vector<Wire::Pending> transfers;
};

Messenger::Messenger(std::shared_ptr<Wire> wire, Dims others, std::function<void()> wake)
    : wire_(std::move(wire)),
      others_(std::move(others)),
      wake_(std::move(wake)),
      receiver_(&Messenger::receive_all, this),
      retirer_(&Messenger::retire_parcels, this) {}

void Messenger::post(int64_t peer, const Notice& notice, std::span<const std::byte> text,
                     std::optional<Message> large) {
  if (is_stopping_) return;
  const size_t weight = notice.type == Notice::Type::kMessage ? weight_of(notice.envelope) : 0;
  const auto parcel = std::make_shared<Parcel>(
      Parcel{peer, weight, std::vector<std::byte>(sizeof(Notice) + text.size()), std::move(large)});
  Notice header = notice;
  header.text_bytes = text.size();
  std::memcpy(parcel->frame.data(), &header, sizeof(Notice));
  std::ranges::copy(text, parcel->frame.begin() + sizeof(Notice));
  Peer& state = peers_[peer];
  state.unwritten_bytes += weight;
  state.unconfirmed_bytes += weight;
  try {
    parcel->transfers.push_back(wire_->send(peer, kNoticeTag, parcel->frame));
    if (parcel->large)
      parcel->transfers.push_back(wire_->send(peer, kLargeMessageTag, parcel->large->rest()));
  } catch (const std::exception&) {
    if (!state.closed) state.closed = Clock::now();
    return;
  }
  parcels_.push_back(parcel);
  changed_.notify_all();
}

void Messenger::send(int64_t peer, Message message) {
  const Notice notice{message.envelope, Notice::Type::kMessage};
  std::scoped_lock lock(mutex_);
  if (message.envelope.bytes() <= kTextBytes) return post(peer, notice, message.rest());
  post(peer, notice, {}, std::move(message));
}

Dims Messenger::peers_behind(size_t allowed_bytes) const {
  std::scoped_lock lock(mutex_);
  Dims behind;
  for (const auto& [peer, state] : peers_) {
    // A peer may end the moment it has a message, before its receipt has left.
    if ((state.closed ? state.unwritten_bytes : state.unconfirmed_bytes) > allowed_bytes)
      behind.push_back(peer);
  }
  return behind;
}

std::vector<std::pair<int64_t, Message>> Messenger::take_arrivals() {
  std::scoped_lock lock(mutex_);
  if (std::exchange(arrived_bytes_, 0) > kMostArrivedBytes) changed_.notify_all();
  return std::exchange(arrivals_, {});
}

void Messenger::set_status(Status status) {
  std::scoped_lock lock(mutex_);
  status_ = status;
}

std::map<int64_t, Messenger::Status> Messenger::call_roll() {
  std::unique_lock lock(mutex_);
  answers_.clear();
  for (int64_t peer : others_) post(peer, {.type = Notice::Type::kQuestion});
  changed_.wait_for(lock, kPatience, [&] { return abort_ || answers_.size() == others_.size(); });
  return answers_;
}

void Messenger::announce_abort(const Abort& abort) {
  const auto reason = std::as_bytes(std::span(abort.reason));
  std::scoped_lock lock(mutex_);
  for (int64_t peer : others_) {
    post(peer, {.type = Notice::Type::kAbort, .completed = abort.completed},
         reason.first(std::min(reason.size(), kTextBytes)));
  }
}

std::optional<Messenger::Abort> Messenger::heard_abort() const {
  std::scoped_lock lock(mutex_);
  return abort_;
}

void Messenger::say_goodbye(const Dims& peers, int64_t completed) {
  std::scoped_lock lock(mutex_);
  for (int64_t peer : peers) post(peer, {.type = Notice::Type::kGoodbye, .completed = completed});
}

void Messenger::probe(const Dims& peers, Clock::duration idle) {
  const Clock::time_point now = Clock::now();
  std::scoped_lock lock(mutex_);
  for (int64_t peer : peers) {
    Peer& state = peers_[peer];
    if (state.closed || now - state.probed < idle) continue;
    state.probed = now;
    post(peer, {.type = Notice::Type::kProbe});
  }
}

bool Messenger::is_gone(int64_t peer, int64_t collective, Clock::duration grace) const {
  std::scoped_lock lock(mutex_);
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return false;
  const Peer& state = found->second;
  return state.closed && Clock::now() - *state.closed >= grace && state.completed < collective;
}

void Messenger::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_stopping_, true)) return;
  changed_.notify_all();
  changed_.wait_for(lock, kPatience, [&] { return parcels_.empty(); });
  lock.unlock();
  wire_->cut();
  receiver_.join();
  retirer_.join();
}

void Messenger::receive_all() {
  pthread_setname_np(pthread_self(), "xla receiver");
  std::vector<std::byte> frame(sizeof(Notice) + kTextBytes);
  try {
    while (true) {
      const int64_t peer = wire_->receive(Wire::kAnyPeer, kNoticeTag, frame)->wait();
      Notice notice{};
      std::memcpy(&notice, frame.data(), sizeof(Notice));
      const auto text = std::span(frame).subspan(sizeof(Notice), notice.text_bytes);
      if (notice.type == Notice::Type::kMessage) {
        accept_message(peer, notice.envelope, text);
      } else {
        accept_notice(peer, notice, text);
      }
      if (notice.type != Notice::Type::kProbe) wake_();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The wire was cut, or a peer died while it was sending. Probes and the roll call find that.
  }
}

void Messenger::accept_message(int64_t peer, const Envelope& envelope,
                               std::span<const std::byte> text) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return arrived_bytes_ <= kMostArrivedBytes || is_stopping_; });
  lock.unlock();
  Message message(envelope);
  std::ranges::copy(text, message.data.get());
  if (envelope.bytes() > kTextBytes) wire_->receive(peer, kLargeMessageTag, message.rest())->wait();
  lock.lock();
  post(peer, {envelope, Notice::Type::kReceipt});
  arrived_bytes_ += weight_of(envelope);
  arrivals_.emplace_back(peer, std::move(message));
}

void Messenger::accept_notice(int64_t peer, const Notice& notice, std::span<const std::byte> text) {
  using enum Notice::Type;
  std::scoped_lock lock(mutex_);
  if (notice.type == kReceipt) peers_[peer].unconfirmed_bytes -= weight_of(notice.envelope);
  if (notice.type == kQuestion) post(peer, {.type = kAnswer, .status = status_});
  if (notice.type == kAnswer) answers_[peer] = notice.status;
  if (notice.type == kGoodbye) peers_[peer].completed = notice.completed;
  if (notice.type == kAbort && !abort_)
    abort_ = {{reinterpret_cast<const char*>(text.data()), text.size()}, notice.completed};
  if (notice.type == kAnswer || notice.type == kAbort) changed_.notify_all();
}

void Messenger::retire_parcels() {
  pthread_setname_np(pthread_self(), "xla sender");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !parcels_.empty() || is_stopping_; });
    if (parcels_.empty()) return;
    const std::shared_ptr<Parcel> parcel = parcels_.front();
    lock.unlock();
    bool is_written = true;
    try {
      for (const Wire::Pending& transfer : parcel->transfers) transfer->wait();
    } catch (const std::exception&) {
      is_written = false;
    }
    lock.lock();
    Peer& state = peers_[parcel->peer];
    if (is_written) state.unwritten_bytes -= parcel->weight;
    if (!is_written && !state.closed) state.closed = Clock::now();
    parcels_.pop_front();
    if (is_stopping_) changed_.notify_all();
  }
}

}  // namespace torch_pjrt::transport
