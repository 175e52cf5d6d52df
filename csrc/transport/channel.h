// Frames over one TCP connection, in both directions. No call blocks.
#pragma once

#include <poll.h>

#include <deque>
#include <optional>

#include "transport/mailbox.h"
#include "transport/tcp_socket.h"

namespace torch_pjrt::transport {

// How far a rank has come.
struct RankStatus {
  int64_t started = 0;
  bool is_compiling = false;
};

struct Notice {
  enum class Type : uint8_t { kMessage, kProbe, kAbort, kGoodbye, kReply };

  Type type;
  // Whether the sender keeps its line from now on, until it leaves.
  bool keeps_line;
  int64_t sender;
  // The addressee's.
  uint64_t secret;
  // Of an abort or a goodbye: the collectives that the sender has completed.
  int64_t completed;
  // Of a reply: the sender's status, and the weight of the message that it has received.
  RankStatus status;
  size_t confirmed_bytes;
};

struct Frame {
  // What a message counts for against the limits on memory.
  size_t weight() const {
    return notice.type == Notice::Type::kMessage ? sizeof(Envelope) + body.envelope.bytes() : 0;
  }

  Notice notice;
  Message body{{.dtype = DType::kU8}};
};

class Channel {
 public:
  explicit Channel(Descriptor socket = Descriptor()) : socket_(std::move(socket)) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { shut_down(socket_); }

  // Frames that wait are sent there.
  void dial(const Address& address);
  void hang_up() { shut_down(socket_); }
  bool has_socket() const { return static_cast<bool>(socket_); }

  void send(Frame frame);
  void flush();
  // A frame without this secret ends the connection.
  std::optional<Frame> receive(uint64_t secret);

  // Whether all that the other side will ever send has been received.
  bool has_ended() const { return has_ended_; }
  // Whether it ended because no host answered, which says nothing of the peer.
  bool found_no_host() const;

  pollfd interest() const;
  // Set by whoever polls. Without it there is nothing to flush or to receive.
  bool is_ready = true;

 private:
  struct Header {
    Envelope envelope;
    Notice notice;
  };

  size_t read_some(std::span<std::byte> space);

  Descriptor socket_;
  std::deque<Frame> outbox_;
  size_t header_bytes_sent_ = 0;
  Header header_{};
  size_t header_bytes_read_ = 0;
  std::optional<Message> arriving_;
  // The first, as errno.
  int error_ = 0;
  bool has_written_ = false;
  bool has_ended_ = false;
};

}  // namespace torch_pjrt::transport
