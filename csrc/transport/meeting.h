// A leader's part in one collective between hosts. Every call blocks, and one is made per meeting.
//
// The leaders first pass round their signatures, and a small array rides along. A large sum or
// broadcast is then the wire's own. The rest go in and out of the caller's arrays, piece by piece:
// the wire's forms of them copy the whole array, or treat NaN and half types otherwise. These take
// a round for each power of two, as in Bruck's algorithm, and so need only the wire's partners.
#pragma once

#include "transport/hosts.h"
#include "transport/reduction.h"
#include "transport/signature.h"
#include "transport/wire.h"

namespace torch_pjrt::transport {

// Elements of an array that belong to one host.
struct Piece {
  int64_t host;
  int64_t start;
  int64_t count;
};
using Pieces = std::vector<Piece>;

class Meeting {
 public:
  // `balance` is the sum over this host's ranks.
  Meeting(Wire& wire, const Call& call, const Hosts& hosts, uint64_t balance);

  void greet(std::span<const std::byte> payload = {});
  // `partial` is what this host's ranks have come to, and is `output` unless it is widened.
  void all_reduce(const Reducer& reducer, std::span<const std::byte> partial, std::byte* output);
  // Writes this host's pieces one after another.
  void reduce_scatter(const Reducer& reducer, std::span<const std::byte> partial,
                      const Pieces& pieces, std::byte* results);
  // This host's pieces are in place already.
  void all_gather(DType dtype, const Pieces& pieces, std::span<std::byte> array);
  void broadcast(int64_t root, std::span<std::byte> array);

  uint64_t remote_balance() const { return remote_balance_; }

 private:
  // A host's payload follows it.
  struct Greeting {
    Signature signature;
    size_t payload_bytes;
  };

  bool rides_along(size_t bytes) const { return bytes <= most_payload_bytes_; }
  int64_t host_ahead(int64_t distance) const;
  // Of the hosts that are so far ahead of this one, from `nearest` to before `end`.
  Pieces pieces_ahead(const Pieces& pieces, int64_t nearest, int64_t end) const;
  std::byte* payload_of(int64_t host) const;
  void reduce_payloads(const Reducer& reducer, const Piece& piece, std::byte* results) const;
  void reduce_pieces(const Reducer& reducer, const std::byte* partial, const Pieces& pieces,
                     std::byte* results);
  void spread_pieces(DType dtype, const Pieces& pieces, std::byte* array);

  Wire& wire_;
  const Call& call_;
  const Hosts& hosts_;
  int64_t host_;
  uint64_t balance_;
  uint64_t remote_balance_ = 0;
  size_t most_payload_bytes_;
  // Every host's greeting, from this one's on, and where each is.
  std::unique_ptr<Greeting[]> room_;
  std::vector<Greeting*> greetings_;
};

}  // namespace torch_pjrt::transport
