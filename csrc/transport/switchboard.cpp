#include "transport/switchboard.h"

#include <algorithm>
#include <thread>

namespace torch_pjrt::transport {
namespace {

// The most lines at a time that are not to be kept. Those to silent peers count only for a while.
constexpr int64_t kMostBriefLines = 64;
constexpr std::chrono::milliseconds kRedialPause(100);
constexpr std::chrono::seconds kLongestShortage(3);

}  // namespace

void Switchboard::label(Notice& notice, int64_t peer) const {
  notice.sender = rank_;
  notice.secret = addresses_.at(peer).secret;
}

void Switchboard::send(int64_t peer, Frame frame) {
  Line& line = lines_[(peer - rank_ + std::ssize(addresses_)) % std::ssize(addresses_)];
  line.peer = peer;
  line.is_kept = line.is_kept || frame.notice.keeps_line;
  ++line.unanswered;
  label(frame.notice, peer);
  line.channel.send(std::move(frame));
}

bool Switchboard::awaits_replies() const {
  return std::ranges::any_of(lines_, [](const auto& each) { return each.second.unanswered != 0; });
}

void Switchboard::wait(const Descriptor& bell, bool takes_calls) {
  std::vector<Channel*> channels;
  for (auto& [distance, line] : lines_) {
    if (line.channel.has_socket()) channels.push_back(&line.channel);
  }
  for (Caller& caller : callers_) {
    caller.channel.is_ready = false;
    if (takes_calls) channels.push_back(&caller.channel);
  }
  std::vector<pollfd> watched;
  watched.reserve(channels.size() + 2);
  for (const Channel* channel : channels) watched.push_back(channel->interest());
  watched.push_back({.fd = bell.get(), .events = POLLIN});
  watched.push_back({.fd = takes_calls ? listener_.socket.get() : -1, .events = POLLIN});
  const int pause = awaits_replies() ? static_cast<int>(kRedialPause.count()) : -1;
  if (poll(watched.data(), watched.size(), pause) < 0 && errno != EINTR) checked(-1, "poll");
  for (size_t i = 0; i < channels.size(); ++i) channels[i]->is_ready = watched[i].revents != 0;
  has_new_callers_ = watched.back().revents != 0;
}

Switchboard::News Switchboard::advance(const RankStatus& status) {
  News news;
  callers_.remove_if([&](Caller& caller) { return serve_caller(caller, status, news); });
  for (auto each = lines_.begin(); each != lines_.end();)
    each = serve_line(each->second, news) ? lines_.erase(each) : std::next(each);
  open_connections();
  return news;
}

// Brief lines soon give their descriptors back.
void Switchboard::open_connections() {
  try {
    if (std::exchange(has_new_callers_, false)) {
      if (Descriptor socket = accept_from(listener_)) callers_.emplace_back(std::move(socket));
    }
    dial_lines();
    out_of_descriptors_since_.reset();
  } catch (const std::system_error&) {
    if (!out_of_descriptors_since_) out_of_descriptors_since_ = Clock::now();
    if (Clock::now() - *out_of_descriptors_since_ > kLongestShortage) throw;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Switchboard::dial_lines() {
  const Clock::time_point now = Clock::now();
  const auto is_fresh = [&](const Line& line) { return now - line.dialled < kRedialPause; };
  int64_t brief = std::ranges::count_if(lines_, [&](const auto& each) {
    return each.second.channel.has_socket() && !each.second.is_kept && is_fresh(each.second);
  });
  // First those that have not been tried, so that they do not wait behind those out of reach.
  for (const bool was_tried : {false, true}) {
    for (auto& [distance, line] : lines_) {
      if (line.channel.has_socket() || is_fresh(line) ||
          (line.dialled != Clock::time_point()) != was_tried ||
          (!line.is_kept && ++brief > kMostBriefLines))
        continue;
      line.channel.dial(addresses_[line.peer]);
      line.dialled = now;
    }
  }
}

bool Switchboard::serve_line(Line& line, News& news) {
  Channel& channel = line.channel;
  if (!channel.has_socket() || !channel.is_ready) return false;
  channel.flush();
  while (std::optional<Frame> reply = channel.receive(listener_.address.secret)) {
    --line.unanswered;
    news.frames.push_back(std::move(*reply));
  }
  if (channel.found_no_host()) {
    channel.hang_up();
    return false;
  }
  if (channel.has_ended()) news.gone.push_back(line.peer);
  return channel.has_ended() || (line.unanswered == 0 && !line.is_kept);
}

// One frame at a time, so that no caller keeps the others waiting. The reply leaves before the
// program has the message, after which it may end at once.
bool Switchboard::serve_caller(Caller& caller, const RankStatus& status, News& news) {
  Channel& channel = caller.channel;
  if (!channel.is_ready) return false;
  if (std::optional<Frame> frame = channel.receive(listener_.address.secret)) {
    if (frame->notice.keeps_line) caller.rank = frame->notice.sender;
    Notice reply{
        .type = Notice::Type::kReply, .status = status, .confirmed_bytes = frame->weight()};
    label(reply, frame->notice.sender);
    channel.send({reply});
    news.frames.push_back(std::move(*frame));
  }
  channel.flush();
  if (channel.has_ended() && caller.rank) news.gone.push_back(*caller.rank);
  return channel.has_ended();
}

}  // namespace torch_pjrt::transport
