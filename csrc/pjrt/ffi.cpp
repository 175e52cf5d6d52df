#include "pjrt/ffi.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <latch>
#include <thread>

#include "pjrt/ffi_abi.h"

namespace torch_pjrt::pjrt {

namespace {

const abi::PluginExtension* find_extension(const Client& client) {
  const PJRT_Extension_Base* extension = client.api()->extension_start;
  while (extension != nullptr && extension->type != PJRT_Extension_Type_FFI) {
    extension = extension->next;
  }
  const bool usable =
      extension != nullptr && extension->struct_size >= sizeof(abi::PluginExtension);
  return usable ? reinterpret_cast<const abi::PluginExtension*>(extension) : nullptr;
}

FfiArray array_of(const abi::ArrayBuffer& buffer) {
  // XLA's PrimitiveType, in the order of DType.
  constexpr std::array kCodes = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 16, 11, 12, 15, 18};
  const auto dtype = static_cast<DType>(std::ranges::find(kCodes, buffer.dtype) - kCodes.begin());
  return {buffer.data, dtype, {buffer.dims, buffer.rank}};
}

// A helper may start only after the call has returned, and then finds nothing left to do.
class SharedLoop {
 public:
  SharedLoop(int64_t count, const std::function<void(int64_t)>& work)
      : count_(count), work_(work), unfinished_(count) {}

  void help() {
    for (int64_t index = next_++; index < count_; index = next_++) {
      try {
        work_(index);
      } catch (const std::exception&) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      unfinished_.count_down();
    }
  }

  void finish() {
    help();
    // The other threads end at about the same time, sooner than a sleeper would wake.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!unfinished_.try_wait() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::yield();
    unfinished_.wait();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  int64_t count_;
  const std::function<void(int64_t)>& work_;
  std::atomic<int64_t> next_ = 0;
  std::latch unfinished_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

size_t FfiCall::operand_count() const { return frame_->operands.size; }

size_t FfiCall::result_count() const { return frame_->results.size; }

FfiArray FfiCall::operand(size_t index) const { return array_of(*frame_->operands.buffers[index]); }

FfiArray FfiCall::result(size_t index) const { return array_of(*frame_->results.buffers[index]); }

void FfiCall::set_on_gpu(const FfiArray& flag, bool value) const {
  // The plugin has loaded the driver, so we need not link it.
  static const auto fill = reinterpret_cast<int (*)(void*, unsigned char, size_t, void*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuMemsetD8Async"));
  abi::StreamArgs args{.struct_size = sizeof(args), .context = frame_->context};
  if (fill == nullptr || frame_->api->stream(&args) != nullptr ||
      fill(flag.data, value ? 1 : 0, 1, args.stream) != 0)
    throw Error("the CUDA driver's cuMemsetD8Async could not write a flag");
}

int64_t FfiCall::thread_count() const {
  int64_t count = 1;
  const abi::Api& api = *frame_->api;
  api.succeeds(api.thread_count, {sizeof(abi::ThreadCountArgs), nullptr, frame_->context, &count});
  return count;
}

void FfiCall::in_parallel(int64_t count, const std::function<void(int64_t)>& work) const {
  using Helper = std::shared_ptr<SharedLoop>;
  const auto help = [](void* data) {
    (*std::unique_ptr<Helper>(static_cast<Helper*>(data)))->help();
  };
  const Helper loop = std::make_shared<SharedLoop>(count, work);
  const abi::Api& api = *frame_->api;
  for (int64_t i = 1; i < count; ++i) {
    void* helper = new Helper(loop);
    if (!api.succeeds(api.schedule,
                      {sizeof(abi::ScheduleArgs), nullptr, frame_->context, help, helper})) {
      help(helper);
    }
  }
  loop->finish();
}

std::span<const int64_t> FfiCall::config() const {
  if (frame_->attributes.size == 0) return {};
  return {frame_->attributes.values[0]->data, frame_->attributes.values[0]->size};
}

void* run_ffi_function(FfiFrame* frame, FfiFunction function) noexcept {
  if (frame->extensions != nullptr && frame->extensions->type == abi::MetadataExtension::kType) {
    abi::Metadata* metadata =
        reinterpret_cast<abi::MetadataExtension*>(frame->extensions)->metadata;
    metadata->version = {.struct_size = sizeof(abi::Version), .major = 0, .minor = 1};
    metadata->traits = 0;
    return nullptr;
  }
  try {
    if (frame->api->version.major != 0 || frame->api->struct_size < sizeof(abi::Api)) {
      throw Error(str_cat("expected XLA's FFI 0.1 or a later 0.x, got ", frame->api->version.major,
                          '.', frame->api->version.minor));
    }
    function(FfiCall(*frame));
    return nullptr;
  } catch (const std::exception& error) {
    if (const auto notify = on_ffi_failure.load()) notify(error.what());
    abi::CreateErrorArgs args{.struct_size = sizeof(abi::CreateErrorArgs),
                              .message = error.what(),
                              .code = PJRT_Error_Code_ABORTED};
    return frame->api->create_error(&args);
  }
}

bool has_ffi(const Client& client) { return find_extension(client) != nullptr; }

void register_handler(const Client& client, std::string_view name, FfiHandler handler) {
  if (!has_ffi(client)) {
    throw Error(str_cat(name, " needs a plugin with XLA's FFI, which this plugin for '",
                        client.platform(), "' is not"));
  }
  const std::string_view platform = client.is_cpu() ? "Host" : "CUDA";
  abi::RegisterArgs args{.struct_size = sizeof(abi::RegisterArgs),
                         .name = name.data(),
                         .name_size = name.size(),
                         .handler = handler,
                         .platform = platform.data(),
                         .platform_size = platform.size()};
  check(client.api(), find_extension(client)->register_handler(&args), "PJRT_FFI_Register_Handler");
}

}  // namespace torch_pjrt::pjrt
