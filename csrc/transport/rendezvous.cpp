#include "transport/rendezvous.h"

#include <algorithm>
#include <bit>
#include <iomanip>
#include <map>
#include <random>
#include <thread>

#include "base/text.h"
#include "transport/collective.h"
#include "transport/local_socket.h"

namespace torch_pjrt::transport {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kNameLength = 16;
constexpr char kShared = 's';
constexpr char kNotShared = '-';

std::string random_name() {
  std::random_device source;
  return str_cat(std::hex, std::setfill('0'), std::setw(8), source(), std::setw(8), source());
}

// Small enough to stay in a core's cache, and smaller on a host of many ranks.
size_t ring_bytes_for(size_t ranks) {
  return std::clamp(std::bit_floor((size_t{4} << 20) / ranks), size_t{64} << 10, size_t{512} << 10);
}

// Empty if Gloo is left to choose.
std::string first_gloo_interface() {
  const char* const given = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string_view names = given != nullptr ? given : "";
  return std::string(names.substr(0, names.find(',')));
}

class Connector {
 public:
  Connector(const Membership& membership, const Rendezvous& rendezvous)
      : self_(membership),
        rendezvous_(rendezvous),
        size_(std::ssize(membership.members)),
        deadline_(Clock::now() + membership.timeout) {
    out_.links.resize(size_);
  }

  Connections connect() && {
    try {
      listener_ = listen_locally(name_);
    } catch (const std::system_error& error) {
      out_.sharing_failure = error.what();
    }
    roster_ = self_.rank == 0 ? lead_roll_call() : answer_roll_call();
    rendezvous_.put(key("shared", self_.rank), share_with_lower_ranks());
    const std::vector<std::string> shared = collect("shared", range(0, size_));
    accept_higher_ranks(shared);
    divide_into_hosts(shared);
    agree_on_loans();
    if (out_.hosts.count() > 1) connect_hosts();
    // Rank 0 may host the store, so it must not go on, and perhaps exit, while others use it.
    rendezvous_.put(key("done", self_.rank), "yes");
    if (self_.rank == 0) collect("done", range(0, size_));
    return std::move(out_);
  }

 private:
  // A store outlives destroyed groups and crashed runs, so nothing in it is trusted unless it
  // quotes a name drawn for this meeting. The roster is every rank's name, in order.
  std::string lead_roll_call() {
    rendezvous_.put("leader", name_);
    std::vector<std::string> names(size_);
    names[0] = name_;
    wait_for_each(range(1, size_), names, [&](int64_t rank) {
      const std::string answer = rendezvous_.get(str_cat("answer/", rank));
      return answer.starts_with(name_) ? answer.substr(kNameLength) : "";
    });
    std::string roster = join(names, "", std::identity());
    rendezvous_.put("roster", roster);
    return roster;
  }

  std::string answer_roll_call() {
    std::string leader;
    while (true) {
      if (const std::string latest = rendezvous_.get("leader"); latest != leader) {
        leader = latest;
        rendezvous_.put(str_cat("answer/", self_.rank), leader + name_);
      }
      std::string roster = rendezvous_.get("roster");
      if (roster.find(name_) != std::string::npos) return roster;
      pause(
          [&] {
            Dims absent = range(0, size_);
            std::erase_if(absent, [&](int64_t rank) {
              const std::string heard =
                  rendezvous_.get(rank == 0 ? "leader" : str_cat("answer/", rank));
              return rank == self_.rank || (!leader.empty() && heard.starts_with(leader));
            });
            return absent.empty() || leader.empty() ? Dims{0} : absent;
          },
          range(0, size_));
    }
  }

  // Returns a mark for each rank up to this one.
  std::string share_with_lower_ranks() {
    try {
      std::map<int64_t, Descriptor> sockets;
      for (int64_t peer : other_axes(size_, {self_.rank})) {
        if (Descriptor socket = connect_locally(name_of(peer))) sockets[peer] = std::move(socket);
      }
      for (auto& [peer, socket] : sockets) {
        if (peer > self_.rank) break;  // It was only counted.
        Descriptor file;
        auto segment = create_segment(ring_bytes_for(sockets.size() + 1), file);
        send_file(socket, self_.rank, file);
        add_link(peer, std::move(segment), std::move(socket));
      }
    } catch (const std::system_error& error) {
      out_.sharing_failure = error.what();
    }
    std::string marks;
    for (int64_t peer = 0; peer < self_.rank; ++peer)
      marks += out_.links[peer] ? kShared : kNotShared;
    return marks + kShared;
  }

  void accept_higher_ranks(const std::vector<std::string>& shared) {
    for (int64_t peer = self_.rank + 1; peer < size_; ++peer) {
      while (shared[peer][self_.rank] == kShared && !out_.links[peer]) {
        Descriptor socket = accept_locally(listener_);
        int64_t sender = 0;
        if (const Descriptor file = receive_file(socket, sender)) {
          add_link(sender, open_segment(file), std::move(socket));
        }
      }
    }
  }

  void add_link(int64_t peer, std::shared_ptr<Segment> segment, Descriptor socket) {
    Descriptor process = process_behind(socket);
    out_.links.at(peer) = std::make_unique<Link>(std::move(segment), self_.rank < peer ? 0 : 1,
                                                 std::move(socket), std::move(process));
  }

  // A rank joins the first host with all of whose ranks it shares memory.
  void divide_into_hosts(const std::vector<std::string>& shared) {
    Hosts& hosts = out_.hosts;
    for (const std::string& marks : shared) {
      const auto is_its_host = [&](const Dims& ranks) {
        return std::ranges::all_of(ranks, [&](int64_t rank) { return marks[rank] == kShared; });
      };
      hosts.add_rank(std::ranges::find_if(hosts.ranks, is_its_host) - hosts.ranks.begin());
    }
    for (int64_t peer = 0; peer < size_; ++peer) {
      if (!hosts.are_together(self_.rank, peer)) out_.links[peer].reset();
    }
  }

  // Arrays are lent only on a host where every rank can read every other's name from its memory.
  void agree_on_loans() {
    const Dims& neighbours = out_.hosts.ranks_beside(self_.rank);
    if (neighbours.size() == 1) return;
    rendezvous_.put(key("address", self_.rank),
                    std::to_string(reinterpret_cast<uintptr_t>(name_.data())));
    const std::vector<std::string> addresses = collect("address", neighbours);
    const bool reads_all = std::ranges::all_of(neighbours, [&](int64_t peer) {
      std::string name(kNameLength, ' ');
      return peer == self_.rank ||
             (out_.links[peer]->copy_from_peer(std::stoull(addresses[peer]),
                                               std::as_writable_bytes(std::span(name))) &&
              name == name_of(peer));
    });
    rendezvous_.put(key("reads", self_.rank), reads_all ? "yes" : "no");
    if (std::ranges::count(collect("reads", neighbours), "no") != 0) return;
    for (const auto& link : out_.links) {
      if (link) link->allow_loans();
    }
  }

  // Rank 0 gathers them, so that each of the others reads the store once.
  std::vector<Address> exchange_addresses(const char* step, const Address& own) {
    rendezvous_.put(key(step, self_.rank), {reinterpret_cast<const char*>(&own), sizeof(own)});
    const std::string table = key(step, size_);
    if (self_.rank == 0)
      rendezvous_.put(table, join(collect(step, range(0, size_)), "", std::identity()));
    std::string all;
    while ((all = rendezvous_.get(table)).empty()) pause([] { return Dims{0}; }, range(0, size_));
    std::vector<Address> addresses(size_);
    all.copy(reinterpret_cast<char*>(addresses.data()), size_ * sizeof(Address));
    return addresses;
  }

  void connect_hosts() {
    const std::string interface = first_gloo_interface();
    Listener listener = listen_on_interface(interface);
    std::vector<Address> addresses = exchange_addresses("listener", listener.address);
    // A host's name may lead to its loopback. Gloo can do with that, as only one of a pair calls.
    const auto outside = std::ranges::find_if_not(addresses, is_loopback);
    if (outside != addresses.end() && std::ranges::any_of(addresses, is_loopback)) {
      if (is_loopback(listener.address)) listener = listen_facing(*outside);
      addresses = exchange_addresses("reachable", listener.address);
    }
    out_.switchboard =
        std::make_unique<Switchboard>(self_.rank, std::move(listener), std::move(addresses));
    const int64_t host = out_.hosts.host_of[self_.rank];
    if (out_.hosts.ranks[host][0] == self_.rank)
      out_.wire = rendezvous_.connect_wire(key("wire", 0), host, out_.hosts.count(), interface);
  }

  std::string name_of(int64_t rank) const {
    return roster_.substr(rank * kNameLength, kNameLength);
  }

  std::string key(const char* step, int64_t rank) const {
    return str_cat(name_of(0), '/', step, '/', rank);
  }

  std::vector<std::string> collect(const char* step, Dims ranks) {
    std::vector<std::string> values(size_);
    wait_for_each(std::move(ranks), values,
                  [&](int64_t rank) { return rendezvous_.get(key(step, rank)); });
    return values;
  }

  // Asks for each of these ranks' values until none is empty.
  void wait_for_each(Dims absent, std::vector<std::string>& values,
                     const std::function<std::string(int64_t)>& ask) {
    while (true) {
      std::erase_if(absent, [&](int64_t rank) {
        values[rank] = ask(rank);
        return !values[rank].empty();
      });
      if (absent.empty()) return;
      pause([&] { return absent; }, absent);
    }
  }

  // Ranks that are not `needed` may have finished, and left.
  void pause(const std::function<Dims()>& absent, const Dims& needed) {
    if (Clock::now() > deadline_) {
      throw Error(str_cat("group '", self_.name, "' could not be formed within ",
                          self_.timeout.count(), " ms: ranks [",
                          join(pick(self_.members, absent())), "] have not arrived"));
    }
    rendezvous_.check_interrupt();
    rendezvous_.check_alive(pick(self_.members, needed));
    std::this_thread::sleep_for(pause_);
    pause_ = std::min(pause_ * 5 / 4, std::chrono::microseconds(20'000));
  }

  const Membership& self_;
  const Rendezvous& rendezvous_;
  int64_t size_;
  Clock::time_point deadline_;
  std::chrono::microseconds pause_{200};
  std::string name_ = random_name();
  std::string roster_;
  Descriptor listener_;
  Connections out_;
};

}  // namespace

Connections connect(const Membership& membership, const Rendezvous& rendezvous) {
  if (membership.members.size() == 1) return {.hosts = {{{0}}, {0}}, .links = Links(1)};
  return Connector(membership, rendezvous).connect();
}

}  // namespace torch_pjrt::transport
