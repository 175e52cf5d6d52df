#include "transport/courier.h"

#include <pthread.h>

#include <utility>

#include "transport/collective.h"

namespace torch_pjrt::transport {

Courier::Courier(std::shared_ptr<Wire> wire, std::function<void()> wake)
    : wire_(std::move(wire)), wake_(std::move(wake)), thread_(&Courier::serve, this) {}

void Courier::start(Job job) {
  std::unique_lock lock(mutex_);
  job_ = std::move(job);
  has_finished_ = false;
  lock.unlock();
  has_job_.notify_one();
}

bool Courier::has_finished() const {
  std::scoped_lock lock(mutex_);
  if (error_) throw Error(*error_);
  return has_finished_;
}

std::optional<Courier::Breakage> Courier::breakage() const {
  std::scoped_lock lock(mutex_);
  return breakage_;
}

void Courier::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_stopping_, true)) return;
  lock.unlock();
  has_job_.notify_one();
  wire_->cut();
  thread_.join();
}

void Courier::serve() {
  pthread_setname_np(pthread_self(), "xla courier");
  while (true) {
    std::unique_lock lock(mutex_);
    has_job_.wait(lock, [&] { return job_ || is_stopping_; });
    if (is_stopping_) return;
    const Job job = std::exchange(job_, nullptr);
    lock.unlock();
    try {
      job(*wire_);
      lock.lock();
      has_finished_ = true;
    } catch (const Error& error) {
      lock.lock();
      error_ = error.what();
    } catch (const std::exception& error) {
      lock.lock();
      breakage_ = {error.what(), std::chrono::steady_clock::now()};
    }
    lock.unlock();
    wake_();
  }
}

}  // namespace torch_pjrt::transport
