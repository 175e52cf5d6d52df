// One rank's connections to the others of a group, each made when it is first needed. One thread
// makes all the calls.
//
// A rank sends on its own line to a peer, which replies there to every frame. Only the caller hangs
// up, so a line that ends, or is refused, means that the peer is gone. A line that is not to be
// kept is hung up once all is answered. So the end of a kept one means that its caller is gone.
#pragma once

#include <chrono>
#include <list>
#include <map>

#include "transport/channel.h"

namespace torch_pjrt::transport {

class Switchboard {
 public:
  struct News {
    std::vector<Frame> frames;
    Dims gone;
  };

  // `addresses` are every rank's.
  Switchboard(int64_t rank, Listener listener, std::vector<Address> addresses)
      : rank_(rank), listener_(std::move(listener)), addresses_(std::move(addresses)) {}
  ~Switchboard() { shut_down(listener_.socket); }

  void send(int64_t peer, Frame frame);
  bool awaits_replies() const;
  // Returns when there may be work, when `bell` can be read, or at the latest after a short pause
  // if a reply is awaited.
  void wait(const Descriptor& bell, bool takes_calls);
  News advance(const RankStatus& status);

 private:
  using Clock = std::chrono::steady_clock;
  struct Line {
    int64_t peer;
    Channel channel;
    int64_t unanswered = 0;
    bool is_kept = false;
    Clock::time_point dialled;
  };
  struct Caller {
    explicit Caller(Descriptor socket) : channel(std::move(socket)) {}

    Channel channel;
    // Known once it has said that it keeps the line.
    std::optional<int64_t> rank;
  };

  void open_connections();
  void dial_lines();
  // Each returns whether the connection is finished with.
  bool serve_line(Line& line, News& news);
  bool serve_caller(Caller& caller, const RankStatus& status, News& news);
  void label(Notice& notice, int64_t peer) const;

  int64_t rank_;
  Listener listener_;
  std::vector<Address> addresses_;
  // By how far ahead the peer is, so that ranks that call everyone begin in different places.
  std::map<int64_t, Line> lines_;
  std::list<Caller> callers_;
  bool has_new_callers_ = false;
  std::optional<Clock::time_point> out_of_descriptors_since_;
};

}  // namespace torch_pjrt::transport
