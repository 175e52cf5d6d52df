#include "distributed/work.h"

#include <thread>
#include <utility>

namespace torch_pjrt::distributed {
namespace {

class RecordedWork final : public c10d::Work {
 public:
  RecordedWork(c10d::OpType type, std::vector<at::Tensor> results, std::function<int64_t()> receive,
               std::function<bool()> is_due)
      : c10d::Work(-1, type),
        results_(std::move(results)),
        receive_(std::move(receive)),
        is_due_(std::move(is_due)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const auto start = std::chrono::steady_clock::now();
    while (timeout > kNoTimeout && !is_due()) {
      const auto waited = std::chrono::steady_clock::now() - start;
      TORCH_CHECK_WITH(DistBackendError, duration_cast<std::chrono::milliseconds>(waited) < timeout,
                       "recv: no message came within ", timeout.count(), " ms");
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    std::unique_lock lock(mutex_);
    const std::function<int64_t()> receive = std::exchange(receive_, nullptr);
    lock.unlock();
    if (receive) sender_ = static_cast<int>(receive());
    return true;
  }

  bool isCompleted() override { return is_due() && wait(kNoTimeout); }
  bool isSuccess() const override { return true; }
  int sourceRank() const override { return sender_; }

  std::vector<at::Tensor> result() override {
    wait(kNoTimeout);
    return results_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result());
    return future;
  }

 private:
  bool is_due() {
    std::scoped_lock lock(mutex_);
    return !receive_ || is_due_();
  }

  std::vector<at::Tensor> results_;
  std::function<int64_t()> receive_;
  std::function<bool()> is_due_;
  std::atomic<int> sender_ = -1;
};

}  // namespace

c10::intrusive_ptr<c10d::Work> finished_work(c10d::OpType type, std::vector<at::Tensor> results) {
  return c10::make_intrusive<RecordedWork>(type, std::move(results), nullptr, nullptr);
}

c10::intrusive_ptr<c10d::Work> receiving_work(std::vector<at::Tensor> results,
                                              std::function<int64_t()> receive,
                                              std::function<bool()> is_due) {
  return c10::make_intrusive<RecordedWork>(c10d::OpType::RECV, std::move(results),
                                           std::move(receive), std::move(is_due));
}

}  // namespace torch_pjrt::distributed
