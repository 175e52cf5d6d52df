#include "transport/mailbox.h"

namespace torch_pjrt::transport {
namespace {
constexpr Lane kMailLane = Lane::kMessages;
}

void Mailbox::post(Message message) {
  unsent_bytes_ += sizeof(Envelope) + message.envelope.bytes();
  outbox_.push_back(std::move(message));
}

void Mailbox::deliver(Message message) {
  const int64_t tag = message.envelope.tag;
  inbox_.emplace(std::pair(tag, arrivals_by_tag_[tag]++), std::move(message));
}

Message Mailbox::take(int64_t tag, int64_t number) {
  return std::move(inbox_.extract({tag, number}).mapped());
}

std::optional<Message> Mailbox::take_oldest(int64_t tag) {
  const auto oldest = inbox_.lower_bound({tag, 0});
  if (oldest == inbox_.end() || oldest->first.first != tag) return std::nullopt;
  return take(tag, oldest->first.second);
}

bool Mailbox::advance(Link& link) {
  const bool sent = send_some(link);
  return receive_some(link) || sent;
}

bool Mailbox::send_some(Link& link) {
  if (outbox_.empty()) return false;
  Message& message = outbox_.front();
  size_t count = 0;
  if (envelope_sent_) {
    count = link.write(kMailLane, message.rest());
    message.moved += count;
  } else {
    count = link.write(kMailLane, std::as_bytes(std::span(&message.envelope, 1)));
    envelope_sent_ = count != 0;
  }
  unsent_bytes_ -= count;
  if (envelope_sent_ && message.rest().empty()) {
    outbox_.pop_front();
    envelope_sent_ = false;
  }
  return count != 0;
}

bool Mailbox::receive_some(Link& link) {
  size_t count = 0;
  if (arriving_) {
    count = link.read(kMailLane, arriving_->rest());
    arriving_->moved += count;
  } else {
    Envelope envelope{};
    count = link.read(kMailLane, std::as_writable_bytes(std::span(&envelope, 1)));
    if (count != 0) arriving_.emplace(envelope);
  }
  if (arriving_ && arriving_->rest().empty()) {
    deliver(std::move(*arriving_));
    arriving_.reset();
  }
  return count != 0;
}

}  // namespace torch_pjrt::transport
