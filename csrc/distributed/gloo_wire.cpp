// Gloo, as the transport's wire.
//
// Gloo fails the transfers that wait on a connection when it closes, but not one that is half
// done. So every wait here can also be ended from outside.
#include "distributed/gloo_wire.h"

#include <ATen/ops/from_blob.h>

#include <array>
#include <future>
#include <mutex>
#include <set>

#include "tensor/tensor.h"

namespace torch_pjrt::distributed {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

constexpr std::chrono::years kForever{10};
constexpr int kTag = 0;

std::vector<at::Tensor> as_tensors(std::span<const std::byte> bytes, DType dtype = DType::kU8) {
  return {at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes) / size_of(dtype)},
                        tensor::to_scalar_type(dtype))};
}

[[noreturn]] void throw_cut() { throw std::runtime_error("the connection was closed"); }

class GlooWire final : public transport::Wire {
 public:
  // Gloo connects two hosts when both first use each other, and blocks until then. With all taking
  // their partners in ascending order, none waits for ever.
  explicit GlooWire(c10::intrusive_ptr<c10d::Backend> gloo)
      : gloo_(std::move(gloo)),
        partners_(transport::partners_of(gloo_->getRank(), gloo_->getSize())) {
    std::array<std::byte, 2> bytes{};
    std::vector ours = as_tensors({&bytes[0], 1});
    std::vector theirs = as_tensors({&bytes[1], 1});
    for (int64_t partner : partners_) {
      const Work sent = gloo_->send(ours, static_cast<int>(partner), kTag);
      gloo_->recv(theirs, static_cast<int>(partner), kTag)->wait();
      sent->wait();
    }
  }

  ~GlooWire() override {
    if (is_stuck_) gloo_.release();  // Its destructor would wait for the thread that is stuck.
  }

  Pending send(int64_t partner, std::span<const std::byte> bytes) override {
    std::vector tensors = as_tensors(bytes);
    return std::make_unique<Tracked>(*this, gloo_->send(tensors, static_cast<int>(partner), kTag));
  }

  Pending receive(int64_t partner, std::span<std::byte> space) override {
    std::vector tensors = as_tensors(space);
    return std::make_unique<Tracked>(*this, gloo_->recv(tensors, static_cast<int>(partner), kTag));
  }

  // Its ring and its binomial tree use only partners.
  bool can_sum(DType dtype) const override {
    return dtype == DType::kF32 || dtype == DType::kF64 || dtype == DType::kI32 ||
           dtype == DType::kI64;
  }

  void sum(DType dtype, std::span<std::byte> array) override {
    std::vector tensors = as_tensors(array, dtype);
    wait_for_collective(gloo_->allreduce(tensors, {.timeout = kForever}));
  }

  void broadcast(int64_t root, std::span<std::byte> array) override {
    std::vector tensors = as_tensors(array);
    wait_for_collective(gloo_->broadcast(tensors, {.rootRank = root, .timeout = kForever}));
  }

  // Gloo has no call for this, but closes all its connections when a wait times out.
  void cut() override {
    constexpr int kUnusedTag = 1 << 20;
    std::byte space{};
    std::vector tensors = as_tensors({&space, 1});
    for (int64_t partner : partners_) {
      try {
        gloo_->recv(tensors, static_cast<int>(partner), kUnusedTag)
            ->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as it should.
      }
    }
    std::scoped_lock lock(mutex_);
    is_cut_ = true;
    for (c10d::Work* work : transfers_) work->abort();
  }

 private:
  class Tracked final : public Transfer {
   public:
    Tracked(GlooWire& wire, Work work) : wire_(wire), work_(std::move(work)) {
      std::scoped_lock lock(wire_.mutex_);
      if (wire_.is_cut_) throw_cut();
      wire_.transfers_.insert(work_.get());
    }

    ~Tracked() override {
      std::scoped_lock lock(wire_.mutex_);
      wire_.transfers_.erase(work_.get());
    }

    void wait() override {
      if (!work_->wait(kForever)) throw_cut();
    }

   private:
    GlooWire& wire_;
    Work work_;
  };

  // A collective cannot be aborted. One that outlasts a cut by this long waits for a transfer that
  // will never end, and touches its array no more.
  void wait_for_collective(const Work& work) {
    constexpr std::chrono::milliseconds kPatience(500);
    const auto ended = std::make_shared<std::promise<void>>();
    const std::future<void> end = ended->get_future();
    work->getFuture()->addCallback([ended](c10::ivalue::Future&) { ended->set_value(); });
    for (bool was_cut = false; end.wait_for(kPatience) != std::future_status::ready;) {
      is_stuck_ = was_cut;
      if (is_stuck_) throw_cut();
      was_cut = is_cut_;
    }
    work->wait();
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  Dims partners_;
  std::mutex mutex_;
  std::set<c10d::Work*> transfers_;
  std::atomic<bool> is_cut_ = false;
  bool is_stuck_ = false;
};

}  // namespace

std::shared_ptr<transport::Wire> wire_over(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_shared<GlooWire>(std::move(gloo));
}

}  // namespace torch_pjrt::distributed
