// A link is one end of a connection between two ranks: for each lane, a ring of bytes each way in
// memory that both have mapped. No call blocks. That memory has no name, so it is private to the
// two, counts against no /dev/shm, and goes when they do, however they end.
//
// A socket beside it carries no data. It wakes an end that sleeps, and closes when an end dies.
#pragma once

#include <poll.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transport/copier.h"
#include "transport/descriptor.h"

namespace torch_pjrt::transport {

// Messages have a lane of their own, since they pass collectives and collectives pass them.
enum class Lane : uint8_t { kCollectives, kMessages };

// Rings move whole units, so that everything in them is aligned and no element is ever split.
constexpr size_t kUnit = 64;

class Segment;
// Shares its memory with the process that is given `file`.
std::shared_ptr<Segment> create_segment(size_t ring_bytes, Descriptor& file);
std::shared_ptr<Segment> open_segment(const Descriptor& file);
// For two ends in this process.
std::shared_ptr<Segment> private_segment(size_t ring_bytes);

class Link {
 public:
  // `end` is 0 or 1. `process` is the peer's pidfd, if known: its forked children could keep the
  // socket open after its death.
  Link(std::shared_ptr<Segment> segment, int end, Descriptor socket,
       Descriptor process = Descriptor());

  // Each moves what it can, up to a limit that lets both ends work at once, and returns how much.
  size_t write(Lane lane, std::span<const std::byte> bytes);
  size_t read(Lane lane, std::span<std::byte> bytes);
  // Reading without a copy.
  std::span<const std::byte> arrived(Lane lane) const;
  void consume(Lane lane, size_t bytes);
  // Whether the peer has consumed all that was written.
  bool is_drained(Lane lane) const;

  // Copies out of the peer's own memory. It fails if the system forbids that, and if the peer has
  // died or aborted, and so may have reused the memory.
  bool copy_from_peer(uintptr_t address, std::span<std::byte> place) const;
  // Both ends must agree, and only after a copy has worked in each direction.
  void allow_loans() { lends_ = true; }
  bool lends() const { return lends_; }

  void set_compiling(bool is_compiling);
  bool is_peer_compiling() const;

  // Where each end last started a collective or waited for one.
  void set_core(int core);
  bool is_peer_on(int core) const;

  void abort(const std::string& reason);
  void hang_up();
  // Both leave what the peer has already written readable.
  std::optional<std::string> peer_abort() const;
  bool peer_left() const { return peer_left_; }
  // Asks the kernel, where peer_left() only remembers the latest answer.
  bool check_peer_left();

  // Between these two, the peer's activity wakes a poll of `watched`. Look at the rings once more
  // before polling.
  void prepare_sleep(std::vector<pollfd>& watched);
  void finish_sleep();

 private:
  std::span<std::byte> room(Lane lane) const;
  void notify();

  std::shared_ptr<Segment> segment_;
  int end_;
  Descriptor socket_;
  Descriptor process_;
  pid_t peer_id_;
  bool lends_ = false;
  Copier copier_;
  bool peer_left_ = false;
};

// Null at this rank's own position, and for those of other hosts.
using Links = std::vector<std::unique_ptr<Link>>;

}  // namespace torch_pjrt::transport
