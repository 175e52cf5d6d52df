#include "transport/channel.h"

#include <sys/socket.h>

#include <array>

namespace torch_pjrt::transport {

void Channel::dial(const Address& address) {
  socket_ = connect_to(address, error_);
  has_ended_ = error_ != 0;
}

void Channel::send(Frame frame) {
  outbox_.push_back(std::move(frame));
  is_ready = true;
}

void Channel::flush() {
  while (!outbox_.empty() && error_ == 0) {
    Message& body = outbox_.front().body;
    Header header{body.envelope, outbox_.front().notice};
    const size_t header_left = sizeof(header) - header_bytes_sent_;
    std::array parts = {iovec{reinterpret_cast<char*>(&header) + header_bytes_sent_, header_left},
                        iovec{body.rest().data(), body.rest().size()}};
    const msghdr both{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t count = sendmsg(socket_.get(), &both, MSG_NOSIGNAL);
    if (count < 0) {
      if (errno != EAGAIN) error_ = errno;
      return;
    }
    has_written_ = true;
    const size_t of_header = std::min<size_t>(count, header_left);
    header_bytes_sent_ += of_header;
    body.moved += count - of_header;
    if (of_header < header_left || !body.rest().empty()) return;
    header_bytes_sent_ = 0;
    outbox_.pop_front();
  }
}

size_t Channel::read_some(std::span<std::byte> space) {
  if (space.empty() || has_ended_) return 0;
  const ssize_t count = recv(socket_.get(), space.data(), space.size(), 0);
  if (count > 0) return count;
  has_ended_ = count == 0 || errno != EAGAIN;
  if (has_ended_ && error_ == 0) error_ = count == 0 ? ECONNRESET : errno;
  return 0;
}

std::optional<Frame> Channel::receive(uint64_t secret) {
  if (!arriving_) {
    const auto bytes = std::as_writable_bytes(std::span(&header_, 1));
    header_bytes_read_ += read_some(bytes.subspan(header_bytes_read_));
    if (header_bytes_read_ < bytes.size()) return std::nullopt;
    if (header_.notice.secret != secret) {
      has_ended_ = true;
      error_ = ECONNRESET;
      return std::nullopt;
    }
    header_bytes_read_ = 0;
    arriving_.emplace(header_.envelope);
  }
  Message& body = *arriving_;
  body.moved += read_some(body.rest());
  if (!body.rest().empty()) return std::nullopt;
  Frame frame{header_.notice, std::move(body)};
  arriving_.reset();
  return frame;
}

bool Channel::found_no_host() const {
  return has_ended_ && !has_written_ && error_ != ECONNREFUSED && error_ != ECONNRESET &&
         error_ != EPIPE;
}

pollfd Channel::interest() const {
  const bool writes = !outbox_.empty() && error_ == 0;
  return {.fd = socket_.get(), .events = static_cast<int16_t>(POLLIN | (writes ? POLLOUT : 0))};
}

}  // namespace torch_pjrt::transport
