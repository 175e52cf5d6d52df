// Runs the transport with a thread for each rank, for ThreadSanitizer to watch. Rank 3 is on a
// host of its own, and the others share rings in one mapping, whose accesses it can follow.
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <iostream>

#include "queue_wire.h"
#include "transport/engine.h"

namespace torch_pjrt::transport {
namespace {

constexpr int64_t kRanks = 4;
constexpr int64_t kRemoteRank = 3;
constexpr size_t kRingBytes = 4096;

std::vector<Connections> connect_all() {
  std::vector<Connections> all(kRanks);
  std::vector<Listener> listeners;
  std::vector<Address> addresses;
  for (int64_t rank = 0; rank < kRanks; ++rank)
    addresses.push_back(listeners.emplace_back(listen_on_interface("lo")).address);
  for (int64_t rank = 0; rank < kRanks; ++rank) {
    all[rank].links.resize(kRanks);
    for (int64_t each : range(0, kRanks)) all[rank].hosts.add_rank(each == kRemoteRank ? 1 : 0);
    all[rank].switchboard =
        std::make_unique<Switchboard>(rank, std::move(listeners[rank]), addresses);
    for (int64_t lower = 0; rank != kRemoteRank && lower < rank; ++lower) {
      std::array<int, 2> sockets{};
      checked(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), "socketpair");
      const auto segment = private_segment(kRingBytes);
      all[lower].links[rank] = std::make_unique<Link>(segment, 0, Descriptor(sockets[0]));
      all[rank].links[lower] = std::make_unique<Link>(segment, 1, Descriptor(sockets[1]));
    }
  }
  const auto leaders = std::make_shared<Network>(2);
  all[0].wire = std::make_shared<QueueWire>(leaders, 0);
  all[kRemoteRank].wire = std::make_shared<QueueWire>(leaders, 1);
  return all;
}

// Returns how many results were wrong.
int run_rank(int64_t rank, std::array<Connections, 2> connections) {
  Engine engine;
  const Membership membership{"stress", rank, range(0, kRanks), std::chrono::seconds(60)};
  const std::array groups = {engine.add(membership, std::move(connections[0])),
                             engine.add(membership, std::move(connections[1]))};
  int wrong = 0;
  for (int64_t round = 0; round < 150; ++round) {
    const int64_t count = round * round % 15013;
    const Envelope envelope{.tag = 1, .dtype = DType::kI64, .count = count};
    std::array sums = {Dims(count, rank + round), Dims(count, rank)};
    engine.send(groups[0], (rank + 1) % kRanks, envelope, sums[0].data());
    std::array<int64_t, 2> numbers{};
    for (int64_t i : {rank % 2, 1 - rank % 2}) {
      const Collective sum{Kind::kAllReduce, DType::kI64, Reduction::kSum, -1, {count}};
      numbers[i] = engine.start(groups[i], sum, sums[i].data(), sums[i].data());
    }
    for (int64_t i : {0, 1}) engine.finish(groups[i], numbers[i]);
    Dims received(count);
    const int64_t sender = (rank + kRanks - 1) % kRanks;
    engine.receive(groups[0], sender, envelope, round, received.data());
    if (sums[0] != Dims(count, 6 + kRanks * round) || sums[1] != Dims(count, 6) ||
        received != Dims(count, sender + round)) {
      ++wrong;
    }
  }
  // Rank 0 never comes to the second barrier; another of its threads aborts the group instead.
  engine.finish(groups[0], engine.start(groups[0], {}, nullptr, nullptr));
  if (rank == 0) {
    const std::jthread aborter([&] { engine.abort(groups[1], "the test is over"); });
  } else {
    try {
      engine.finish(groups[1], engine.start(groups[1], {}, nullptr, nullptr));
      ++wrong;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): as it should.
    }
  }
  for (GroupId group : groups) engine.close(group);
  return wrong;
}

}  // namespace
}  // namespace torch_pjrt::transport

int main() {  // NOLINT(bugprone-exception-escape): which fails the test.
  namespace transport = torch_pjrt::transport;
  std::array groups = {transport::connect_all(), transport::connect_all()};
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> ranks;
    for (int64_t rank = 0; rank < transport::kRanks; ++rank) {
      ranks.emplace_back([&, rank] {
        wrong +=
            transport::run_rank(rank, {std::move(groups[0][rank]), std::move(groups[1][rank])});
      });
    }
  }
  std::cout << wrong << " wrong\n";
  return wrong == 0 ? 0 : 1;
}
