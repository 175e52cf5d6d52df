#include "transport/meeting.h"

#include <algorithm>
#include <array>
#include <bit>

#include "transport/scratch.h"

namespace torch_pjrt::transport {
namespace {

// For all the other hosts together.
constexpr size_t kPayloadBytes = size_t{64} << 10;
constexpr int64_t kChunkBytes = int64_t{2} << 20;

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
      balance_(balance),
      most_payload_bytes_(kPayloadBytes / (hosts.count() - 1)),
      greetings_(hosts.count()) {}

int64_t Meeting::host_ahead(int64_t distance) const {
  return (host_ + hosts_.count() + distance) % hosts_.count();
}

Pieces Meeting::pieces_ahead(const Pieces& pieces, int64_t nearest, int64_t end) const {
  Pieces chosen = pieces;
  std::erase_if(chosen, [&](const Piece& piece) {
    const int64_t distance = (piece.host - host_ + hosts_.count()) % hosts_.count();
    return distance < nearest || distance >= end;
  });
  return chosen;
}

std::byte* Meeting::payload_of(int64_t host) const {
  return reinterpret_cast<std::byte*>(greetings_[host] + 1);
}

void Meeting::greet(std::span<const std::byte> payload) {
  const auto units_for = [](size_t bytes) {
    return 1 + (bytes + sizeof(Greeting) - 1) / sizeof(Greeting);
  };
  const int64_t hosts = hosts_.count();
  const size_t units = hosts * units_for(most_payload_bytes_);
  room_ = std::make_unique_for_overwrite<Greeting[]>(units);
  Greeting& ours = room_[0] = {call_.signature, payload.size()};
  ours.signature.balance = balance_;
  greetings_[host_] = &ours;
  std::ranges::copy(payload, payload_of(host_));
  const auto end_of_first = [&](int64_t count) {
    Greeting* const last = greetings_[host_ahead(count - 1)];
    return last + units_for(last->payload_bytes);
  };
  for (int64_t known = 1; known < hosts; known *= 2) {
    const int64_t count = std::min(known, hosts - known);
    const std::span space(end_of_first(known), room_.get() + units);
    Transfers transfers;
    transfers.push_back(wire_.receive(host_ahead(known), std::as_writable_bytes(space)));
    transfers.push_back(
        wire_.send(host_ahead(-known), std::as_bytes(std::span(&ours, end_of_first(count)))));
    wait_for_all(transfers);
    for (int64_t i = known; i < known + count; ++i) greetings_[host_ahead(i)] = end_of_first(i);
  }
  for (int64_t host : other_axes(hosts, {host_})) {
    call_.check(ours.signature, hosts_.ranks[host][0], greetings_[host]->signature);
    remote_balance_ += greetings_[host]->signature.balance;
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

// In each round a host hands on its sums for the further half of the hosts that it still has, and
// gets others for the nearer half. One chunk arrives while the one before is reduced.
void Meeting::reduce_pieces(const Reducer& reducer, const std::byte* partial, const Pieces& pieces,
                            std::byte* results) {
  const DType dtype = reducer.partial_dtype();
  const Pieces chunks = in_chunks(pieces, kChunkBytes / size_of(dtype));
  const int64_t bytes = call_.signature.elements * size_of(dtype);
  const int64_t stride = std::min(kChunkBytes, bytes);
  const auto room = make_scratch(2 * stride);
  const auto sums = make_scratch(hosts_.count() > 2 ? bytes : 0);
  // Where this host's latest sums for each host are.
  std::vector<const std::byte*> latest(hosts_.count(), partial);
  auto half = static_cast<int64_t>(std::bit_floor<uint64_t>(hosts_.count() - 1));
  for (int64_t held = hosts_.count(); held > 1; held = half, half /= 2) {
    Transfers sends;
    for (const Piece& chunk : pieces_ahead(chunks, half, held))
      sends.push_back(wire_.send(host_ahead(half), bytes_of(chunk, dtype, latest[chunk.host])));
    const Pieces due = pieces_ahead(chunks, 0, held - half);
    std::array<Wire::Pending, 2> receives;
    const auto place_of = [&](size_t i) { return room.get() + i % 2 * stride; };
    const auto ask_for = [&](size_t i) {
      if (i >= due.size()) return;
      const std::span place(place_of(i), due[i].count * size_of(dtype));
      receives[i % 2] = wire_.receive(host_ahead(-half), place);
    };
    ask_for(0);
    for (size_t i = 0; i < due.size(); ++i) {
      ask_for(i + 1);
      receives[i % 2]->wait();
      const std::array<const std::byte*, 2> sources = {
          bytes_of(due[i], dtype, latest[due[i].host]).data(), place_of(i)};
      if (half > 1) {
        reduce(reducer.partial_reduction(), dtype, sources, bytes_of(due[i], dtype, sums.get()));
      } else {
        reducer.finish(sources, due[i].count, place_of(i), results);
        results += due[i].count * size_of(call_.collective.dtype);
      }
    }
    for (int64_t distance = 0; distance < held - half; ++distance)
      latest[host_ahead(distance)] = sums.get();
    wait_for_all(sends);
  }
}

void Meeting::spread_pieces(DType dtype, const Pieces& pieces, std::byte* array) {
  for (int64_t known = 1; known < hosts_.count(); known *= 2) {
    const int64_t count = std::min(known, hosts_.count() - known);
    Transfers transfers;
    for (const Piece& piece : pieces_ahead(pieces, known, known + count))
      transfers.push_back(wire_.receive(host_ahead(known), bytes_of(piece, dtype, array)));
    for (const Piece& piece : pieces_ahead(pieces, 0, count))
      transfers.push_back(wire_.send(host_ahead(-known), bytes_of(piece, dtype, array)));
    wait_for_all(transfers);
  }
}

}  // namespace torch_pjrt::transport
