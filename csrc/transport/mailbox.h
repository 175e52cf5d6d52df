// The messages between this rank and one peer. A message is copied when it is sent and kept when it
// arrives, so neither side waits for the other, and a send outlives the program that made it.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "base/type.h"
#include "transport/link.h"
#include "transport/scratch.h"

namespace torch_pjrt::transport {

struct alignas(kUnit) Envelope {
  int64_t tag;
  DType dtype;
  int64_t count;

  size_t bytes() const { return count * size_of(dtype); }
};

struct Message {
  explicit Message(const Envelope& envelope)
      : envelope(envelope), data(make_scratch(envelope.bytes())) {}

  std::span<std::byte> rest() const { return {data.get() + moved, envelope.bytes() - moved}; }

  Envelope envelope;
  Scratch data;
  size_t moved = 0;
};

class Mailbox {
 public:
  void post(Message message);
  // For a message that this rank sends to itself.
  void deliver(Message message);
  bool advance(Link& link);
  size_t unsent_bytes() const { return unsent_bytes_; }

  // Messages with one tag are numbered from zero in the order they were sent.
  bool has(int64_t tag, int64_t number) const { return inbox_.contains({tag, number}); }
  Message take(int64_t tag, int64_t number);
  std::optional<Message> take_oldest(int64_t tag);

 private:
  bool send_some(Link& link);
  bool receive_some(Link& link);

  std::deque<Message> outbox_;
  bool envelope_sent_ = false;
  size_t unsent_bytes_ = 0;
  std::optional<Message> arriving_;
  std::map<int64_t, int64_t> arrivals_by_tag_;
  std::map<std::pair<int64_t, int64_t>, Message> inbox_;
};

}  // namespace torch_pjrt::transport
