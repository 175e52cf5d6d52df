// A leader's thread for a group's collectives between hosts, one job at a time. The wire's calls
// block, and the program goes on computing meanwhile.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "transport/wire.h"

namespace torch_pjrt::transport {

class Courier {
 public:
  using Job = std::function<void(Wire&)>;
  struct Breakage {
    std::string cause;
    std::chrono::steady_clock::time_point since;
  };

  // `wake` is called on that thread when a job has ended.
  Courier(std::shared_ptr<Wire> wire, std::function<void()> wake);
  ~Courier() { stop(); }

  void start(Job job);
  // Throws the job's Error. A job whose wire broke never finishes: why it broke is known elsewhere.
  bool has_finished() const;
  std::optional<Breakage> breakage() const;
  // Cuts the wire. From its return on, the job's arrays are left alone.
  void stop();

 private:
  void serve();

  std::shared_ptr<Wire> wire_;
  std::function<void()> wake_;
  mutable std::mutex mutex_;
  std::condition_variable has_job_;
  Job job_;
  bool has_finished_ = false;
  bool is_stopping_ = false;
  std::optional<std::string> error_;
  std::optional<Breakage> breakage_;
  std::thread thread_;
};

}  // namespace torch_pjrt::transport
