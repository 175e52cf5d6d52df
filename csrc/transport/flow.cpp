#include "transport/flow.h"

#include <algorithm>
#include <cstring>

namespace torch_pjrt::transport {
namespace {

// Below this, the system call costs more than a second copy.
constexpr size_t kSmallestLoan = size_t{128} << 10;
// What is borrowed to be reduced should still be in the core's cache by then.
constexpr size_t kStagingBytes = size_t{128} << 10;
// The engine serves other links in between.
constexpr size_t kLongestBorrowing = size_t{2} << 20;

}  // namespace

bool is_lent(const Link& link, size_t bytes) { return link.lends() && bytes >= kSmallestLoan; }

size_t Outflow::advance() {
  if (rest_.empty()) return 0;
  size_t count = 0;
  if (!is_lent_) {
    count = link_.write(Lane::kCollectives, rest_);
  } else if (!is_offered_) {
    const auto address = reinterpret_cast<uintptr_t>(rest_.data());
    is_offered_ = link_.write(Lane::kCollectives, std::as_bytes(std::span(&address, 1))) != 0;
  } else if (link_.is_drained(Lane::kCollectives)) {  // The address is consumed last.
    count = rest_.size();
  }
  rest_ = rest_.subspan(count);
  return count;
}

bool Inflow::borrow(std::span<std::byte> place) const {
  const std::span<const std::byte> offer = link_.arrived(Lane::kCollectives);
  if (offer.empty()) return false;
  uintptr_t address = 0;
  std::memcpy(&address, offer.data(), sizeof(address));
  return link_.copy_from_peer(address + consumed_, place);
}

size_t Inflow::read(std::span<std::byte> place) {
  if (left_ == 0) return 0;
  size_t count = std::min(left_, kLongestBorrowing);
  if (!is_lent_) {
    const std::span<const std::byte> ready = peek();
    count = ready.size();
    std::ranges::copy(ready, place.begin());
  } else if (!borrow(place.first(count))) {
    count = 0;
  }
  if (count != 0) consume(count);
  return count;
}

std::span<const std::byte> Inflow::peek(std::byte* room) {
  if (!is_lent_) {
    const std::span<const std::byte> ready = link_.arrived(Lane::kCollectives);
    return ready.first(std::min(left_, ready.size()));
  }
  if (staged_.empty() && left_ != 0) {
    if (room == nullptr && !staging_)
      staging_ = std::make_unique_for_overwrite<std::byte[]>(kStagingBytes);
    const std::span place(room != nullptr ? room : staging_.get(), std::min(left_, kStagingBytes));
    if (borrow(place)) staged_ = place;
  }
  return staged_;
}

void Inflow::consume(size_t bytes) {
  left_ -= bytes;
  consumed_ += bytes;
  if (!is_lent_) return link_.consume(Lane::kCollectives, bytes);
  if (!staged_.empty()) staged_ = staged_.subspan(bytes);
  if (left_ == 0) link_.consume(Lane::kCollectives, sizeof(uintptr_t));
}

}  // namespace torch_pjrt::transport
