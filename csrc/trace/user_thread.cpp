#include "trace/user_thread.h"

#include <unistd.h>

namespace torch_pjrt::trace {
namespace {

std::atomic<const UserThreadPtr& (*)()> thread_finder = &UserThread::own;

struct ThreadLifetime {
  ~ThreadLifetime() { thread->has_ended = true; }

  UserThreadPtr thread{new UserThread{.is_main = gettid() == getpid()}};
};

}  // namespace

const UserThreadPtr& UserThread::current() { return thread_finder.load()(); }

const UserThreadPtr& UserThread::own() {
  thread_local const ThreadLifetime lifetime;
  return lifetime.thread;
}

void UserThread::set_finder(const UserThreadPtr& (*find)()) { thread_finder = find; }

}  // namespace torch_pjrt::trace
