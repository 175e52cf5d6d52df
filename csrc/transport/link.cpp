#include "transport/link.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "transport/local_socket.h"

namespace torch_pjrt::transport {
namespace {

constexpr size_t kLongestStep = size_t{64} << 10;

size_t in_whole_units(size_t bytes) { return (bytes + kUnit - 1) / kUnit * kUnit; }

// Counts of all bytes ever moved, each on a cache line of its own.
struct Ring {
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
};

// All zeros is the initial state.
struct End {
  std::array<Ring, 2> outgoing;
  alignas(64) std::atomic<bool> asleep;
  std::atomic<bool> aborted;
  std::atomic<bool> compiling;
  std::atomic<int> core;
  std::array<char, 1500> reason;
};

constexpr size_t kHeaderBytes = 4096;
static_assert(2 * sizeof(End) <= kHeaderBytes);

}  // namespace

class Segment {
 public:
  Segment(size_t bytes, int flags, int file)
      : bytes_(bytes), memory_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0)) {
    checked(memory_ == MAP_FAILED ? -1 : 0, "mmap");
  }
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() { munmap(memory_, bytes_); }

  End& end(int index) const { return static_cast<End*>(memory_)[index]; }
  Ring& ring(int writer, Lane lane) const {
    return end(writer).outgoing[static_cast<size_t>(lane)];
  }
  size_t ring_bytes() const { return (bytes_ - kHeaderBytes) / 4; }

  // Up to `most` bytes of a ring from `position` on, as far as they are contiguous.
  std::span<std::byte> stretch(int writer, Lane lane, uint64_t position, size_t most) const {
    const size_t index = 2 * static_cast<size_t>(writer) + static_cast<size_t>(lane);
    const size_t start = position % ring_bytes();
    return {static_cast<std::byte*>(memory_) + kHeaderBytes + index * ring_bytes() + start,
            std::min({most, ring_bytes() - start, kLongestStep})};
  }

 private:
  size_t bytes_;
  void* memory_;
};

std::shared_ptr<Segment> create_segment(size_t ring_bytes, Descriptor& file) {
  file = Descriptor(checked(memfd_create("torch-pjrt", MFD_CLOEXEC), "memfd_create"));
  checked(fchmod(file.get(), S_IRUSR | S_IWUSR), "fchmod");
  checked(ftruncate(file.get(), static_cast<off_t>(kHeaderBytes + 4 * ring_bytes)), "ftruncate");
  return open_segment(file);
}

std::shared_ptr<Segment> open_segment(const Descriptor& file) {
  struct stat status{};
  checked(fstat(file.get(), &status), "fstat");
  return std::make_shared<Segment>(status.st_size, MAP_SHARED, file.get());
}

std::shared_ptr<Segment> private_segment(size_t ring_bytes) {
  return std::make_shared<Segment>(kHeaderBytes + 4 * ring_bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

Link::Link(std::shared_ptr<Segment> segment, int end, Descriptor socket, Descriptor process)
    : segment_(std::move(segment)),
      end_(end),
      socket_(std::move(socket)),
      process_(std::move(process)),
      peer_id_(process_id_behind(socket_)) {}

std::span<std::byte> Link::room(Lane lane) const {
  const Ring& ring = segment_->ring(end_, lane);
  const uint64_t written = ring.written;
  return segment_->stretch(end_, lane, written, segment_->ring_bytes() - (written - ring.read));
}

size_t Link::write(Lane lane, std::span<const std::byte> bytes) {
  if (bytes.empty()) return 0;
  const std::span<std::byte> space = room(lane);
  const size_t count = std::min(bytes.size(), space.size());
  if (count == 0) return 0;
  copier_.copy(bytes.first(count), space.data());
  segment_->ring(end_, lane).written += in_whole_units(count);
  notify();
  return count;
}

std::span<const std::byte> Link::arrived(Lane lane) const {
  const Ring& ring = segment_->ring(1 - end_, lane);
  const uint64_t read = ring.read;
  return segment_->stretch(1 - end_, lane, read, ring.written - read);
}

void Link::consume(Lane lane, size_t bytes) {
  segment_->ring(1 - end_, lane).read += in_whole_units(bytes);
  notify();
}

size_t Link::read(Lane lane, std::span<std::byte> bytes) {
  if (bytes.empty()) return 0;
  const std::span<const std::byte> ready = arrived(lane);
  const size_t count = std::min(bytes.size(), ready.size());
  if (count == 0) return 0;
  std::memcpy(bytes.data(), ready.data(), count);
  consume(lane, count);
  return count;
}

bool Link::is_drained(Lane lane) const {
  const Ring& ring = segment_->ring(end_, lane);
  return ring.read == ring.written;
}

bool Link::copy_from_peer(uintptr_t address, std::span<std::byte> place) const {
  const iovec to{place.data(), place.size()};
  const iovec from{std::bit_cast<void*>(address), place.size()};
  return process_vm_readv(peer_id_, &to, 1, &from, 1, 0) == std::ssize(place) &&
         !segment_->end(1 - end_).aborted;
}

void Link::set_compiling(bool is_compiling) { segment_->end(end_).compiling = is_compiling; }

bool Link::is_peer_compiling() const { return segment_->end(1 - end_).compiling; }

void Link::set_core(int core) {
  std::atomic<int>& shown = segment_->end(end_).core;
  if (shown != core) shown = core;  // The peer reads this line at each of its writes.
}

bool Link::is_peer_on(int core) const { return segment_->end(1 - end_).core == core; }

void Link::abort(const std::string& reason) {
  End& own = segment_->end(end_);
  if (own.aborted) return;
  reason.copy(own.reason.data(), own.reason.size() - 1);
  own.aborted = true;
  notify();
}

void Link::hang_up() { shutdown(socket_.get(), SHUT_RDWR); }

std::optional<std::string> Link::peer_abort() const {
  const End& peer = segment_->end(1 - end_);
  return peer.aborted ? std::optional<std::string>(peer.reason.data()) : std::nullopt;
}

void Link::notify() {
  std::atomic<bool>& asleep = segment_->end(1 - end_).asleep;
  if (asleep && asleep.exchange(false)) send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void Link::prepare_sleep(std::vector<pollfd>& watched) {
  if (peer_left_) return;
  segment_->end(end_).asleep = true;
  watched.push_back({.fd = socket_.get(), .events = POLLIN});
  if (process_) watched.push_back({.fd = process_.get(), .events = POLLIN});
}

void Link::finish_sleep() {
  if (peer_left_) return;
  segment_->end(end_).asleep = false;
  std::array<char, 64> calls{};
  recv(socket_.get(), calls.data(), calls.size(), MSG_DONTWAIT);
  check_peer_left();
}

bool Link::check_peer_left() {
  std::array<pollfd, 2> ends = {
      {{.fd = socket_.get(), .events = POLLRDHUP}, {.fd = process_.get(), .events = POLLIN}}};
  peer_left_ = peer_left_ || poll(ends.data(), ends.size(), 0) > 0;
  return peer_left_;
}

}  // namespace torch_pjrt::transport
