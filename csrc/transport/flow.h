// An array on its way over a link. A small one goes through the ring. A large one is lent where
// the system allows it: only its address is sent, and the peer copies straight from there.
#pragma once

#include "transport/link.h"

namespace torch_pjrt::transport {

bool is_lent(const Link& link, size_t bytes);

class Outflow {
 public:
  Outflow(Link& link, std::span<const std::byte> bytes)
      : link_(link), rest_(bytes), is_lent_(is_lent(link, bytes.size())) {}

  // Returns how many bytes have just gone.
  size_t advance();
  // Those that may not be overwritten yet, at the end of the array.
  size_t bytes_left() const { return rest_.size(); }

 private:
  Link& link_;
  std::span<const std::byte> rest_;
  bool is_lent_;
  bool is_offered_ = false;
};

class Inflow {
 public:
  Inflow(Link& link, size_t bytes) : link_(link), left_(bytes), is_lent_(is_lent(link, bytes)) {}

  // Copies the next bytes to the start of `place`, and returns how many.
  size_t read(std::span<std::byte> place);
  // Reading a few at a time, with no copy out of a ring. Lent bytes are put at `room`, if given.
  std::span<const std::byte> peek(std::byte* room = nullptr);
  void consume(size_t bytes);
  size_t bytes_left() const { return left_; }

 private:
  bool borrow(std::span<std::byte> place) const;

  Link& link_;
  size_t left_;
  bool is_lent_;
  size_t consumed_ = 0;
  std::unique_ptr<std::byte[]> staging_;
  std::span<std::byte> staged_;
};

}  // namespace torch_pjrt::transport
