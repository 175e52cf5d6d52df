// A wire between threads. It aborts on a transfer that a real one could not make.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

#include "transport/wire.h"

namespace torch_pjrt::transport {

struct Network {
  struct Letter {
    int64_t from;
    int64_t to;
    std::vector<std::byte> bytes;
  };

  int64_t hosts;
  std::mutex mutex;
  std::condition_variable changed;
  std::list<Letter> letters;
};

class QueueWire final : public Wire {
 public:
  QueueWire(std::shared_ptr<Network> network, int64_t rank)
      : network_(std::move(network)), rank_(rank) {}

  Pending send(int64_t peer, std::span<const std::byte> bytes) override {
    if (std::ranges::count(partners_of(rank_, network_->hosts), peer) == 0) std::abort();
    std::scoped_lock lock(network_->mutex);
    network_->letters.push_back({rank_, peer, {bytes.begin(), bytes.end()}});
    network_->changed.notify_all();
    return std::make_unique<Deferred>([] {});
  }

  Pending receive(int64_t peer, std::span<std::byte> space) override {
    const auto is_wanted = [=, this](const Network::Letter& letter) {
      return letter.to == rank_ && letter.from == peer;
    };
    return std::make_unique<Deferred>([=, this] {
      std::unique_lock lock(network_->mutex);
      auto& letters = network_->letters;
      network_->changed.wait(lock,
                             [&] { return is_cut_ || std::ranges::any_of(letters, is_wanted); });
      if (is_cut_) throw std::runtime_error("cut");
      const auto letter = std::ranges::find_if(letters, is_wanted);
      if (letter->bytes.size() > space.size()) std::abort();
      std::ranges::copy(letter->bytes, space.begin());
      letters.erase(letter);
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
    explicit Deferred(std::function<void()> work) : work(std::move(work)) {}
    void wait() override { work(); }
    std::function<void()> work;
  };

  std::shared_ptr<Network> network_;
  int64_t rank_;
  bool is_cut_ = false;
};

}  // namespace torch_pjrt::transport
