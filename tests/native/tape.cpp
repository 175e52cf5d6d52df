// Threads record on one tape, over storages of their own and shared ones, while a launcher takes
// their cuts. No plugin is loaded: a cut is checked, and its outputs are settled without buffers.
#include "trace/tape.h"

#include <deque>
#include <random>
#include <thread>

#include "expect.h"
#include "ir/storage_primitives.h"
#include "runtime/launcher.h"

namespace torch_pjrt {

void pjrt::Release::operator()(PJRT_Buffer* /*buffer*/) const noexcept {}
void pjrt::free_dropped_buffers() {}

namespace {

constexpr int64_t kElements = 8;

void settle_outputs(const trace::Recording& recording) {
  trace::Cut cut = recording.whole;
  cut.prepare();
  for (const trace::Cut::Input& input : cut.inputs) {
    expect(input.value->settled);
    expect(!input.donated_to || input.value->holders == 0);
  }
  expect(cut.computation().outputs.size() == cut.outputs.size());
  for (const trace::Cut::Output& output : cut.outputs) output.value->settle({});
}

void use_tape(trace::Tape& tape, runtime::Launcher& launcher, std::deque<trace::Storage>& shared,
              unsigned seed) {
  std::mt19937 random(seed);
  std::array<std::optional<trace::Storage>, 3> own;
  const auto any_storage = [&]() -> trace::Storage& {
    if (random() % 4 == 0) return shared[random() % shared.size()];
    std::optional<trace::Storage>& chosen = own.at(random() % own.size());
    return chosen ? *chosen : chosen.emplace(4 * kElements, tape);
  };
  // The whole storage, a dense piece of it, and every other element.
  const std::array<ir::Geometry, 3> views = {ir::Geometry(DType::kF32, {kElements}, {1}),
                                             ir::Geometry(DType::kF32, {3}, {1}),
                                             ir::Geometry(DType::kF32, {3}, {2})};
  for (int step = 0; step < 3000; ++step) {
    const ir::Geometry& view = views.at(random() % views.size());
    const auto offset = static_cast<int64_t>(view.sizes[0] == kElements ? 0 : random() % 4);
    const trace::Place from{&any_storage(), offset};
    const trace::Place to{&any_storage(), offset};
    const unsigned action = random() % 16;
    if (action == 0) {
      tape.cut(trace::Tape::Scope::kSync, {});
    } else if (action == 1) {
      tape.share(*to.storage, *from.storage);
    } else if (action == 2) {
      own.at(random() % own.size()).reset();
    } else if (action == 3) {
      const trace::Tape::Contents read = tape.contents_of(*from.storage);
      if (read.pending) tape.cut_recording_of(*read.value.get(), {});
      if (read.value) launcher.wait_until([&] { return read.value->settled.load(); });
    } else {
      tape.record(ir::copy_primitive(view, view), {&from, 1}, {}, {&to, 1});
    }
  }
}

}  // namespace
}  // namespace torch_pjrt

int main() {  // NOLINT(bugprone-exception-escape): that fails the test.
  using namespace torch_pjrt;
  static auto* const launcher = new runtime::Launcher(0, true, [] {}, [] {});
  trace::Tape tape([](trace::Recording recording) {
    launcher->submit([taken = std::move(recording)] { settle_outputs(taken); });
  });
  std::deque<trace::Storage> shared;
  while (shared.size() < 3) shared.emplace_back(4 * kElements, tape);
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 4; ++seed)
    threads.emplace_back([&, seed] { use_tape(tape, *launcher, shared, seed); });
  for (std::thread& thread : threads) thread.join();
  tape.cut(trace::Tape::Scope::kAll, {});
  launcher->wait_for_all_but(0);
  expect(launcher->submitted() > 100);
  std::cout << "passed\n";
}
