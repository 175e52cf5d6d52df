// Runs the transport with a thread for each rank, for ThreadSanitizer to watch. Rank 3 is on a
// host of its own, and the others share rings in one mapping, whose accesses it can follow.
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <list>

#include "transport/engine.h"

namespace torch_pjrt::transport {
namespace {

constexpr int64_t kRanks = 4;
constexpr int64_t kRemoteRank = 3;
constexpr size_t kRingBytes = 4096;

struct Network {
  struct Letter {
    int64_t from;
    int64_t to;
    int tag;
    std::vector<std::byte> bytes;
  };

  std::mutex mutex;
  std::condition_variable changed;
  std::list<Letter> letters;
};

class QueueWire final : public Wire {
 public:
  QueueWire(std::shared_ptr<Network> network, int64_t rank)
      : network_(std::move(network)), rank_(rank) {}

  Pending send(int64_t peer, int tag, std::span<const std::byte> bytes) override {
    std::scoped_lock lock(network_->mutex);
    network_->letters.push_back({rank_, peer, tag, {bytes.begin(), bytes.end()}});
    network_->changed.notify_all();
    return std::make_unique<Deferred>([peer] { return peer; });
  }

  Pending receive(int64_t peer, int tag, std::span<std::byte> space) override {
    const auto is_wanted = [=, this](const Network::Letter& letter) {
      return letter.to == rank_ && letter.tag == tag && (peer == kAnyPeer || letter.from == peer);
    };
    return std::make_unique<Deferred>([=, this] {
      std::unique_lock lock(network_->mutex);
      auto& letters = network_->letters;
      network_->changed.wait(lock,
                             [&] { return is_cut_ || std::ranges::any_of(letters, is_wanted); });
      if (is_cut_) throw std::runtime_error("cut");
      const auto letter = std::ranges::find_if(letters, is_wanted);
      const int64_t sender = letter->from;
      std::ranges::copy(letter->bytes, space.begin());
      letters.erase(letter);
      return sender;
    });
  }

  bool can_sum(DType /*dtype*/) const override { return false; }
  void sum(DType /*dtype*/, std::span<std::byte> /*array*/) override { std::abort(); }
  void broadcast(int64_t /*root*/, std::span<std::byte> /*array*/) override { std::abort(); }

  void cut() override {
    std::scoped_lock lock(network_->mutex);
    is_cut_ = true;
    network_->changed.notify_all();
  }

 private:
  struct Deferred final : Transfer {
    explicit Deferred(std::function<int64_t()> work) : work(std::move(work)) {}
    int64_t wait() override { return work(); }
    std::function<int64_t()> work;
  };

  std::shared_ptr<Network> network_;
  int64_t rank_;
  bool is_cut_ = false;
};

std::vector<Connections> connect_all() {
  std::vector<Connections> all(kRanks);
  const auto everyone = std::make_shared<Network>();
  for (int64_t rank = 0; rank < kRanks; ++rank) {
    all[rank].links.resize(kRanks);
    for (int64_t each : range(0, kRanks)) all[rank].hosts.add_rank(each == kRemoteRank ? 1 : 0);
    all[rank].wire_of_all = std::make_shared<QueueWire>(everyone, rank);
    for (int64_t lower = 0; rank != kRemoteRank && lower < rank; ++lower) {
      std::array<int, 2> sockets{};
      checked(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()), "socketpair");
      const auto segment = private_segment(kRingBytes);
      all[lower].links[rank] = std::make_unique<Link>(segment, 0, Descriptor(sockets[0]));
      all[rank].links[lower] = std::make_unique<Link>(segment, 1, Descriptor(sockets[1]));
    }
  }
  const auto leaders = std::make_shared<Network>();
  all[0].wire_of_leaders = std::make_shared<QueueWire>(leaders, 0);
  all[kRemoteRank].wire_of_leaders = std::make_shared<QueueWire>(leaders, 1);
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
