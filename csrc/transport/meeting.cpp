#include "transport/meeting.h"

#include <algorithm>
#include <array>

namespace torch_pjrt::transport {
namespace {

constexpr int kMeetingTag = 0;
// Both are for all the other hosts together.
constexpr size_t kPayloadBytes = size_t{64} << 10;
constexpr int64_t kChunkBytes = int64_t{2} << 20;
constexpr int64_t kSmallestChunkBytes = int64_t{64} << 10;

using Transfers = std::vector<Wire::Pending>;

void wait_for_all(Transfers& transfers) {
  for (const Wire::Pending& transfer : transfers) transfer->wait();
  transfers.clear();
}

template <typename Byte>
std::span<Byte> bytes_of(const Piece& piece, DType dtype, Byte* array) {
  return {array + piece.start * size_of(dtype), static_cast<size_t>(piece.count * size_of(dtype))};
}

Pieces in_chunks(const Pieces& pieces, int64_t longest) {
  Pieces chunks;
  for (const auto& [host, start, count] : pieces) {
    for (int64_t done = 0; done < count; done += longest)
      chunks.push_back({host, start + done, std::min(longest, count - done)});
  }
  return chunks;
}

}  // namespace

Meeting::Meeting(Wire& wire, const Call& call, const Hosts& hosts, uint64_t balance)
    : wire_(wire),
      call_(call),
      hosts_(hosts),
      host_(hosts.host_of[call.rank]),
      others_(other_axes(hosts.count(), {host_})),
      balance_(balance),
      frame_units_(1 + kPayloadBytes / others_.size() / kUnit),
      frames_(std::make_unique_for_overwrite<Signature[]>(hosts.count() * frame_units_)) {}

std::span<Signature> Meeting::frame_of(int64_t host) const {
  return {frames_.get() + host * frame_units_, frame_units_};
}

std::byte* Meeting::payload_of(int64_t host) const {
  return std::as_writable_bytes(frame_of(host)).data() + sizeof(Signature);
}

void Meeting::greet(std::span<const std::byte> payload) {
  Signature& ours = frame_of(host_)[0] = call_.signature;
  ours.balance = balance_;
  std::ranges::copy(payload, payload_of(host_));
  const auto sent = std::as_bytes(frame_of(host_)).first(sizeof(Signature) + payload.size());
  Transfers transfers;
  for (int64_t host : others_) {
    transfers.push_back(wire_.receive(host, kMeetingTag, std::as_writable_bytes(frame_of(host))));
    transfers.push_back(wire_.send(host, kMeetingTag, sent));
  }
  wait_for_all(transfers);
  for (int64_t host : others_) {
    call_.check(ours, hosts_.ranks[host][0], frame_of(host)[0]);
    remote_balance_ += frame_of(host)[0].balance;
  }
}

void Meeting::all_reduce(const Reducer& reducer, std::span<const std::byte> partial,
                         std::byte* output) {
  const int64_t count = call_.signature.elements;
  const DType dtype = call_.collective.dtype;
  if (rides_along(partial.size())) {
    greet(partial);
    return reduce_payloads(reducer, {host_, 0, count}, output);
  }
  greet();
  // A ring saves nothing between two hosts, and takes more rounds.
  if (hosts_.count() > 2 && call_.collective.reduction == Reduction::kSum && wire_.can_sum(dtype))
    return wire_.sum(dtype, {output, partial.size()});
  Pieces pieces;
  int64_t start = 0;
  for (int64_t share : even_shares(count, hosts_.count()))
    pieces.push_back({std::ssize(pieces), std::exchange(start, start + share), share});
  reduce_pieces(reducer, partial.data(), pieces, bytes_of(pieces[host_], dtype, output).data());
  spread_pieces(dtype, pieces, output);
}

void Meeting::reduce_scatter(const Reducer& reducer, std::span<const std::byte> partial,
                             const Pieces& pieces, std::byte* results) {
  if (!rides_along(partial.size())) {
    greet();
    return reduce_pieces(reducer, partial.data(), pieces, results);
  }
  greet(partial);
  for (const Piece& piece : pieces) {
    if (piece.host != host_) continue;
    reduce_payloads(reducer, piece, results);
    results += piece.count * size_of(call_.collective.dtype);
  }
}

void Meeting::all_gather(DType dtype, const Pieces& pieces, std::span<std::byte> array) {
  if (!rides_along(array.size())) {
    greet();
    return spread_pieces(dtype, pieces, array.data());
  }
  std::vector<std::byte> own;
  for (const Piece& piece : pieces) {
    const std::span<std::byte> bytes = bytes_of(piece, dtype, array.data());
    if (piece.host == host_) own.insert(own.end(), bytes.begin(), bytes.end());
  }
  greet(own);
  std::vector<size_t> taken(hosts_.count());
  for (const Piece& piece : pieces) {
    const std::span<std::byte> place = bytes_of(piece, dtype, array.data());
    std::copy_n(payload_of(piece.host) + taken[piece.host], place.size(), place.begin());
    taken[piece.host] += place.size();
  }
}

void Meeting::broadcast(int64_t root, std::span<std::byte> array) {
  if (!rides_along(array.size())) {
    greet();
    return wire_.broadcast(root, array);
  }
  greet(root == host_ ? array : std::span<std::byte>());
  if (root != host_) std::copy_n(payload_of(root), array.size(), array.begin());
}

void Meeting::reduce_payloads(const Reducer& reducer, const Piece& piece,
                              std::byte* results) const {
  std::vector<std::byte*> sources;
  for (int64_t host = 0; host < hosts_.count(); ++host)
    sources.push_back(bytes_of(piece, reducer.partial_dtype(), payload_of(host)).data());
  reducer.finish(sources, piece.count, sources[host_], results);
}

// One chunk arrives from every host while the one before is reduced.
void Meeting::reduce_pieces(const Reducer& reducer, const std::byte* partial, const Pieces& pieces,
                            std::byte* results) {
  const DType dtype = reducer.partial_dtype();
  const int64_t longest =
      std::max(kChunkBytes / std::ssize(others_), kSmallestChunkBytes) / size_of(dtype);
  const int64_t stride = std::min(longest, call_.signature.elements) * size_of(dtype);
  const auto room = std::make_unique_for_overwrite<std::byte[]>(2 * others_.size() * stride);
  const auto place_of = [&](size_t chunk, size_t other) {
    return room.get() + (chunk % 2 * others_.size() + other) * stride;
  };
  Pieces own;
  Transfers sends;
  for (const Piece& chunk : in_chunks(pieces, longest)) {
    if (chunk.host == host_) {
      own.push_back(chunk);
    } else {
      sends.push_back(wire_.send(chunk.host, kMeetingTag, bytes_of(chunk, dtype, partial)));
    }
  }
  std::array<Transfers, 2> receives;
  const auto ask_for = [&](size_t chunk) {
    for (size_t other = 0; chunk < own.size() && other < others_.size(); ++other) {
      const std::span place(place_of(chunk, other), own[chunk].count * size_of(dtype));
      receives[chunk % 2].push_back(wire_.receive(others_[other], kMeetingTag, place));
    }
  };
  ask_for(0);
  for (size_t chunk = 0; chunk < own.size(); ++chunk) {
    ask_for(chunk + 1);
    wait_for_all(receives[chunk % 2]);
    std::vector<const std::byte*> sources;
    for (size_t other = 0; other < others_.size(); ++other)
      sources.push_back(place_of(chunk, other));
    sources.insert(sources.begin() + host_, bytes_of(own[chunk], dtype, partial).data());
    reducer.finish(sources, own[chunk].count, place_of(chunk, 0), results);
    results += own[chunk].count * size_of(call_.collective.dtype);
  }
  wait_for_all(sends);
}

void Meeting::spread_pieces(DType dtype, const Pieces& pieces, std::byte* array) {
  Transfers transfers;
  for (const Piece& piece : pieces) {
    if (piece.host != host_)
      transfers.push_back(wire_.receive(piece.host, kMeetingTag, bytes_of(piece, dtype, array)));
  }
  for (const Piece& piece : pieces) {
    for (int64_t host : piece.host == host_ ? others_ : Dims())
      transfers.push_back(wire_.send(host, kMeetingTag, bytes_of(piece, dtype, array)));
  }
  wait_for_all(transfers);
}

}  // namespace torch_pjrt::transport
