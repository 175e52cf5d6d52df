#include "transport/messenger.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace torch_pjrt::transport {
namespace {

// With more than this waiting for the program, senders are kept waiting.
constexpr size_t kMostArrivedBytes = size_t{1} << 30;
constexpr std::chrono::seconds kPatience(1);
constexpr std::chrono::milliseconds kTimePerProbe(10);

}  // namespace

Messenger::Messenger(std::unique_ptr<Switchboard> switchboard, int64_t shown_rank, Dims others,
                     std::function<void()> wake)
    : others_(std::move(others)),
      wake_(std::move(wake)),
      bell_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {
  thread_ = std::thread([this, shown_rank, own = std::move(switchboard)] {
    pthread_setname_np(pthread_self(), "xla messenger");
    try {
      serve(*own);
    } catch (const std::exception& error) {  // Out of memory or descriptors. Peers find it gone.
      std::scoped_lock lock(mutex_);
      if (!abort_)
        abort_ = {str_cat("rank ", shown_rank, " cannot connect to other hosts: ", error.what()),
                  0};
    }
  });
}

void Messenger::post(int64_t peer, Frame frame) {
  if (stop_by_) return;
  Peer& state = peers_[peer];
  state.unconfirmed_bytes += frame.weight();
  if (state.closed) return;
  if (outbox_.empty()) eventfd_write(bell_.get(), 1);
  outbox_.emplace_back(peer, std::move(frame));
}

void Messenger::send(int64_t peer, Message message) {
  std::scoped_lock lock(mutex_);
  post(peer, {{.type = Notice::Type::kMessage, .keeps_line = true}, std::move(message)});
}

Dims Messenger::peers_behind(size_t allowed_bytes) const {
  std::scoped_lock lock(mutex_);
  Dims behind;
  for (const auto& [peer, state] : peers_) {
    if (state.unconfirmed_bytes > allowed_bytes) behind.push_back(peer);
  }
  return behind;
}

std::vector<std::pair<int64_t, Message>> Messenger::take_arrivals() {
  std::scoped_lock lock(mutex_);
  if (std::exchange(arrived_bytes_, 0) > kMostArrivedBytes) eventfd_write(bell_.get(), 1);
  return std::exchange(arrivals_, {});
}

void Messenger::set_status(RankStatus status) {
  std::scoped_lock lock(mutex_);
  status_ = status;
}

std::map<int64_t, RankStatus> Messenger::call_roll() {
  std::unique_lock lock(mutex_);
  answers_.clear();
  for (int64_t peer : others_) post(peer, {{Notice::Type::kProbe}});
  answered_.wait_for(lock, kPatience, [&] { return abort_ || answers_.size() == others_.size(); });
  return answers_;
}

void Messenger::announce_abort(const Abort& abort) {
  std::scoped_lock lock(mutex_);
  for (int64_t peer : others_) {
    Message reason({.dtype = DType::kU8, .count = std::ssize(abort.reason)});
    std::ranges::copy(std::as_bytes(std::span(abort.reason)), reason.data.get());
    post(peer, {{.type = Notice::Type::kAbort, .completed = abort.completed}, std::move(reason)});
  }
}

std::optional<Messenger::Abort> Messenger::heard_abort() const {
  std::scoped_lock lock(mutex_);
  return abort_;
}

void Messenger::say_goodbye(const Dims& peers, int64_t completed) {
  std::scoped_lock lock(mutex_);
  for (int64_t peer : peers) post(peer, {{.type = Notice::Type::kGoodbye, .completed = completed}});
}

void Messenger::watch(const Dims& peers) {
  std::scoped_lock lock(mutex_);
  for (int64_t peer : peers) {
    if (!std::exchange(peers_[peer].is_watched, true))
      post(peer, {{.type = Notice::Type::kProbe, .keeps_line = true}});
  }
}

void Messenger::probe(const Dims& peers, Clock::duration idle) {
  const Clock::time_point now = Clock::now();
  idle = std::max<Clock::duration>(idle, kTimePerProbe * peers.size());
  std::scoped_lock lock(mutex_);
  for (int64_t peer : peers) {
    Peer& state = peers_[peer];
    if (state.closed || now - state.probed < idle) continue;
    state.probed = now;
    post(peer, {{Notice::Type::kProbe}});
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
  if (stop_by_) return;
  stop_by_ = Clock::now() + kPatience;
  lock.unlock();
  eventfd_write(bell_.get(), 1);
  thread_.join();
}

void Messenger::serve(Switchboard& switchboard) {
  while (true) {
    eventfd_t rings = 0;
    eventfd_read(bell_.get(), &rings);
    std::unique_lock lock(mutex_);
    for (auto& [peer, frame] : std::exchange(outbox_, {})) switchboard.send(peer, std::move(frame));
    const RankStatus status = status_;
    const std::optional<Clock::time_point> stop_by = stop_by_;
    lock.unlock();
    Switchboard::News news = switchboard.advance(status);
    lock.lock();
    for (Frame& frame : news.frames) accept(std::move(frame));
    for (int64_t peer : news.gone) peers_[peer].closed = peers_[peer].closed.value_or(Clock::now());
    const bool has_room = arrived_bytes_ <= kMostArrivedBytes;
    lock.unlock();
    if (!news.frames.empty()) wake_();
    if (stop_by && (!switchboard.awaits_replies() || Clock::now() > *stop_by)) return;
    switchboard.wait(bell_, has_room);
  }
}

void Messenger::accept(Frame frame) {
  using enum Notice::Type;
  const Notice& notice = frame.notice;
  if (notice.type == kMessage) {
    arrived_bytes_ += frame.weight();
    arrivals_.emplace_back(notice.sender, std::move(frame.body));
  } else if (notice.type == kReply) {
    peers_[notice.sender].unconfirmed_bytes -= notice.confirmed_bytes;
    answers_[notice.sender] = notice.status;
  } else if (notice.type == kGoodbye) {
    peers_[notice.sender].completed = notice.completed;
  } else if (notice.type == kAbort && !abort_) {
    const auto* const text = reinterpret_cast<const char*>(frame.body.data.get());
    abort_ = {{text, frame.body.envelope.bytes()}, notice.completed};
  }
  answered_.notify_all();
}

}  // namespace torch_pjrt::transport
