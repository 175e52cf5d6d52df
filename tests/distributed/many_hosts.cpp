// More hosts than can be had as processes, each a thread, for AddressSanitizer to watch.
#include <sys/resource.h>

#include <filesystem>
#include <iostream>
#include <numeric>
#include <random>

#include "../native/expect.h"
#include "queue_wire.h"
#include "transport/meeting.h"
#include "transport/messenger.h"

namespace torch_pjrt::transport {
namespace {

using namespace std::chrono_literals;

// Each host has pieces of any size, in any order, or none.
void test_meetings(int64_t count, int64_t longest_piece) {
  std::mt19937_64 random(count);
  Hosts hosts;
  Pieces pieces;
  int64_t elements = 0;
  for (int64_t host = 0; host < count; ++host) {
    hosts.add_rank(host);
    const auto size = static_cast<int64_t>(1 + random() % longest_piece);
    pieces.push_back({static_cast<int64_t>(random() % count), elements, size});
    elements += size;
  }
  const Dims members = range(0, count);
  const auto network = std::make_shared<Network>(count);
  const auto run_host = [&](int64_t host) {
    QueueWire wire(network, host);
    const Call call({Kind::kAllReduce, DType::kI64, Reduction::kAverage, -1, {elements}}, 1, host,
                    members);
    const Reducer reducer(Reduction::kAverage, DType::kI64, count);
    const auto meeting = [&] { return Meeting(wire, call, hosts, host); };
    const auto bytes = [](Dims& array) { return std::as_writable_bytes(std::span(array)); };
    Dims own = range(2 * host, 2 * host + elements);
    const Dims means = range(count - 1, count - 1 + elements);
    Dims share;
    Dims gathered(elements);
    for (const auto [owner, start, size] : pieces) {
      if (owner != host) continue;
      share.insert(share.end(), means.begin() + start, means.begin() + start + size);
      std::copy_n(means.begin() + start, size, gathered.begin() + start);
    }
    Dims results(share.size());
    meeting().reduce_scatter(reducer, bytes(own), pieces, bytes(results).data());
    expect(results == share);
    meeting().all_gather(DType::kI64, pieces, bytes(gathered));
    expect(gathered == means);
    Meeting last = meeting();
    last.all_reduce(reducer, bytes(own), bytes(own).data());
    expect(own == means);
    expect(std::cmp_equal(last.remote_balance(), count * (count - 1) / 2 - host));
  };
  std::vector<std::jthread> threads;
  for (int64_t host : members) threads.emplace_back(run_host, host);
}

bool comes_true(const std::function<bool()>& condition) {
  for (int i = 0; i < 3000 && !condition(); ++i) std::this_thread::sleep_for(10ms);
  return condition();
}

int64_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

void test_notices(int64_t count) {
  std::vector<Listener> listeners;
  std::vector<Address> addresses;
  for (int64_t rank = 0; rank < count; ++rank)
    addresses.push_back(listeners.emplace_back(listen_on_interface("lo")).address);
  addresses[2].secret += 1;  // As if another process had that port by now.
  // The first to be called are stopped: their kernel takes the call, and nothing answers.
  std::vector<std::optional<Messenger>> ranks(count);
  const Dims stopped = range(3, 73);
  const Dims healthy = range(73, count);
  for (int64_t rank : other_axes(count, stopped)) {
    ranks[rank]
        .emplace(std::make_unique<Switchboard>(rank, std::move(listeners[rank]), addresses), rank,
                 other_axes(count, {rank}), [] {})
        .set_status({rank});
  }
  ranks[1].reset();
  // Too few for a connection to every rank at once. Both of its ends are in this process.
  const int64_t at_rest = open_descriptors();
  const rlimit limit{static_cast<rlim_t>(at_rest + count), static_cast<rlim_t>(at_rest + count)};
  checked(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");

  // NOLINTBEGIN(bugprone-unchecked-optional-access)
  Messenger& first = *ranks[0];
  expect(comes_true([&] { return first.call_roll().size() == healthy.size(); }));
  for (const auto& [rank, status] : first.call_roll()) expect(status.started == rank);
  for (int64_t rank = 1; rank < count; ++rank) expect(first.is_gone(rank, 1, 0s) == (rank < 3));
  first.announce_abort({"for a reason", 7});
  for (int64_t rank : healthy) {
    expect(comes_true([&] { return ranks[rank]->heard_abort().has_value(); }));
    expect(ranks[rank]->heard_abort()->reason == "for a reason");
  }
  expect(!ranks[2]->heard_abort());
  // NOLINTEND(bugprone-unchecked-optional-access)
  expect(comes_true([&] { return open_descriptors() == at_rest + std::ssize(stopped); }));
}

}  // namespace
}  // namespace torch_pjrt::transport

int main() {  // NOLINT(bugprone-exception-escape): that fails the test.
  using namespace torch_pjrt::transport;
  for (int64_t hosts = 2; hosts <= 19; ++hosts) {
    for (int64_t longest_piece : {5, 3000}) test_meetings(hosts, longest_piece);
  }
  test_meetings(6, 600'000);
  test_meetings(125, 2);
  test_notices(250);
  std::cout << "passed\n";
}
