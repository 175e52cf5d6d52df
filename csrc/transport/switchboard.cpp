#include "transport/switchboard.h"

#include <algorithm>

namespace torch_pjrt::transport {
namespace {

// The most lines at a time that carry only notices.
constexpr int64_t kMostBriefLines = 64;
constexpr std::chrono::milliseconds kRedialPause(100);

}  // namespace

void Switchboard::label(Notice& notice, int64_t peer) const {
  notice.sender = rank_;
  notice.secret = addresses_.at(peer).secret;
}

void Switchboard::send(int64_t peer, Frame frame) {
  Line& line = lines_[(peer - rank_ + std::ssize(addresses_)) % std::ssize(addresses_)];
  line.peer = peer;
  line.is_kept = line.is_kept || frame.notice.type == Notice::Type::kMessage;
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
  for (Channel& caller : callers_) {
    caller.is_ready = false;
    if (takes_calls) channels.push_back(&caller);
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
  if (std::exchange(has_new_callers_, false)) {
    if (Descriptor socket = accept_from(listener_)) callers_.emplace_back(std::move(socket));
  }
  callers_.remove_if([&](Channel& caller) { return serve_caller(caller, status, news); });
  for (auto each = lines_.begin(); each != lines_.end();)
    each = serve_line(each->second, news) ? lines_.erase(each) : std::next(each);
  dial_lines();
  return news;
}

void Switchboard::dial_lines() {
  int64_t brief = std::ranges::count_if(lines_, [](const auto& each) {
    return each.second.channel.has_socket() && !each.second.is_kept;
  });
  const Clock::time_point now = Clock::now();
  for (auto& [distance, line] : lines_) {
    if (line.channel.has_socket() || now < line.next_try) continue;
    if (line.is_kept || ++brief <= kMostBriefLines) line.channel.dial(addresses_[line.peer]);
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
    line.next_try = Clock::now() + kRedialPause;
    return false;
  }
  if (channel.has_ended()) news.gone.push_back(line.peer);
  return channel.has_ended() || (line.unanswered == 0 && !line.is_kept);
}

// One frame at a time, so that no caller keeps the others waiting. The reply leaves before the
// program has the message, after which it may end at once.
bool Switchboard::serve_caller(Channel& caller, const RankStatus& status, News& news) {
  if (!caller.is_ready) return false;
  if (std::optional<Frame> frame = caller.receive(listener_.address.secret)) {
    Notice reply{
        .type = Notice::Type::kReply, .status = status, .confirmed_bytes = frame->weight()};
    label(reply, frame->notice.sender);
    caller.send({reply});
    news.frames.push_back(std::move(*frame));
  }
  caller.flush();
  return caller.has_ended();
}

}  // namespace torch_pjrt::transport
