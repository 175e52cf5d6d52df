#include "tensor/generator.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/XLAHooksInterface.h>

#include <cstring>
#include <map>
#include <mutex>

#include "base/process.h"
#include "base/ranks.h"
#include "runtime/runtime.h"
#include "tensor/guard.h"
#include "tensor/tensor.h"
#include "trace/capture.h"

namespace torch_pjrt::tensor {
namespace {

constexpr uint64_t kSeedBias = 0x9e3779b97f4a7c15;

class Generator final : public c10::GeneratorImpl {
 public:
  // Saved as 16 bytes, in the layout of CUDA's state, which DTensor relies on.
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  Generator(int device, State state)
      : GeneratorImpl(c10::Device(at::kXLA, static_cast<c10::DeviceIndex>(device)),
                      c10::DispatchKeySet(c10::DispatchKey::XLA)),
        state_(state) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t current_seed() const override { return state_.seed; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "expected an xla generator's state of ",
                sizeof(State), " bytes, got ", bytes.numel());
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override { return new Generator(device().index(), state_); }

  State state_;
};

// Each is made when it is first wanted, since seeding must not start the devices to count them.
struct Defaults {
  std::mutex mutex;
  std::map<int, at::Generator> by_device;
  std::optional<uint64_t> common_seed;
};

const NoDestructor<Defaults> kDefaults;

struct Hooks final : at::XLAHooksInterface {
  void init() const override {}
  bool hasXLA() const override { return true; }
  std::string showConfig() const override { return "  - XLA through torch-pjrt\n"; }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(runtime::Runtime::expected_device_count());
  }
  c10::DeviceIndex getCurrentDevice() const override { return xla_device().index(); }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    const DeviceScope scope(checked_index({at::kXLA, index}));
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(checked_index({at::kXLA, index}),
                                         Generator::State{c10::default_rng_seed_val, 0});
  }
};

// PyTorch looks the hooks up under this key and no other.
const at::RegistererXLAHooksRegistry kHooks("torch_xla::detail::XLAHooks", at::XLAHooksRegistry(),
                                            [](auto... /*arguments*/) {
                                              return std::make_unique<Hooks>();
                                            });

}  // namespace

const at::Generator& default_generator() {
  Defaults& defaults = *kDefaults;
  std::scoped_lock lock(defaults.mutex);
  at::Generator& generator = defaults.by_device[current_device];
  if (!generator.defined()) {
    const uint64_t seed = defaults.common_seed.value_or(c10::detail::getNonDeterministicRandom());
    generator = at::make_generator<Generator>(current_device, Generator::State{seed, 0});
  }
  return generator;
}

void seed_own_devices(uint64_t seed) {
  default_generator();
  Defaults& defaults = *kDefaults;
  std::scoped_lock lock(defaults.mutex);
  if (!ranks_are_threads) defaults.common_seed = seed;
  for (auto& [device, generator] : defaults.by_device) {
    if (!is_own_device(device)) continue;
    std::scoped_lock own_lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

uint64_t next_random_key(const std::optional<at::Generator>& generator) {
  trace::Capture::refuse("draw random numbers on the host, or from a generator of its own");
  at::Generator source = generator && generator->defined() ? *generator : default_generator();
  TORCH_CHECK(source.device().is_xla(), "Expected a 'xla' device type for generator but found '",
              source.device().type(), "'");
  std::scoped_lock lock(source.mutex());
  const uint64_t offset = source.get_offset();
  source.set_offset(offset + 4);
  return scramble(scramble(source.current_seed() + kSeedBias) + offset);
}

int64_t continuing_seed() {
  at::Generator source = default_generator();
  std::scoped_lock lock(source.mutex());
  const uint64_t position = scramble(source.current_seed() + kSeedBias) + source.get_offset();
  return static_cast<int64_t>(unscramble(position) - kSeedBias);
}

ir::Scalar random_key_scalar(const std::optional<at::Generator>& generator) {
  trace::Capture* capture = trace::Capture::current();
  if (capture != nullptr && !generator) return capture->draw_random_key();
  return {.bits = static_cast<int64_t>(next_random_key(generator)), .varies = true};
}

}  // namespace torch_pjrt::tensor
