#include "transport/relay.h"

#include <sys/socket.h>

#include <array>
#include <thread>

namespace torch_pjrt::transport {
namespace {

// What goes over the wire. Only the bytes in use are sent.
struct Frame {
  enum class Kind : uint8_t { kData, kAbort, kClose };
  static constexpr size_t kCapacity = size_t{1} << 20;

  std::span<std::byte> first(size_t payload_bytes) {
    return {reinterpret_cast<std::byte*>(this), offsetof(Frame, payload) + payload_bytes};
  }

  Kind kind;
  size_t size;
  std::array<std::byte, kCapacity> payload;
};

}  // namespace

Relay::Started Relay::start(std::shared_ptr<Wire> wire, int64_t peer, size_t ring_bytes) {
  const std::shared_ptr<Relay> relay(new Relay(std::move(wire), peer));
  std::array<int, 2> sockets{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()), "socketpair");
  Descriptor near_socket(sockets[0]);
  Descriptor far_socket(sockets[1]);
  const std::shared_ptr<Segment> segment = private_segment(ring_bytes);
  relay->far_end_ = std::make_unique<Link>(segment, 1, std::move(far_socket));
  // The threads keep the relay alive, since one that waits on the wire cannot be recalled.
  for (Lane lane : {Lane::kCollectives, Lane::kMessages}) {
    std::thread(&Relay::send_lane, relay, lane).detach();
    std::thread(&Relay::receive_lane, relay, lane).detach();
  }
  return {std::make_unique<Link>(segment, 0, std::move(near_socket), Descriptor(),
                                 [relay] { relay->wake(); }),
          relay};
}

void Relay::close() {
  closing_ = true;
  wake();
}

void Relay::wait_closed(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return senders_ == 0; });
}

void Relay::send_lane(Lane lane) {
  const auto frame = std::make_unique_for_overwrite<Frame>();
  try {
    do {
      wait_until(
          [&] { return !far_end_->arrived(lane).empty() || far_end_->peer_abort() || closing_; });
      frame->kind = Frame::Kind::kData;
      frame->size = 0;
      while (const size_t count =
                 far_end_->read(lane, std::span(frame->payload).subspan(frame->size))) {
        frame->size += count;
      }
      if (frame->size == 0) {
        const std::string reason = far_end_->peer_abort().value_or("");
        frame->kind = reason.empty() ? Frame::Kind::kClose : Frame::Kind::kAbort;
        frame->size = reason.copy(reinterpret_cast<char*>(frame->payload.data()), Frame::kCapacity);
      }
      wire_->send(peer_, lane, frame->first(frame->size));
    } while (frame->kind == Frame::Kind::kData);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the receivers report it.
  }
  --senders_;
  wake();
}

void Relay::receive_lane(Lane lane) {
  const auto frame = std::make_unique_for_overwrite<Frame>();
  try {
    while (true) {
      wire_->receive(peer_, lane, frame->first(Frame::kCapacity));
      if (frame->kind != Frame::Kind::kData) break;
      std::span<const std::byte> rest = std::span(frame->payload).first(frame->size);
      while (!rest.empty() && !closing_) {
        wait_until([&] { return far_end_->has_room(lane) || closing_; });
        rest = rest.subspan(far_end_->write(lane, rest));
      }
    }
    if (frame->kind == Frame::Kind::kAbort) {
      std::scoped_lock lock(mutex_);
      far_end_->abort({reinterpret_cast<const char*>(frame->payload.data()), frame->size});
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peer has died.
  }
  if (--receivers_ == 0) far_end_->hang_up();
}

void Relay::wait_until(const std::function<bool()>& ready) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, ready);
}

void Relay::wake() {
  {
    std::scoped_lock lock(mutex_);
  }
  changed_.notify_all();
}

}  // namespace torch_pjrt::transport
