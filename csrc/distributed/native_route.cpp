// Each collective is a program of its own, with a replica on each member's device. So the ranks'
// other programs need not be alike, and a subgroup involves no other device.
//
// A plugin's collective waits for ever, or ends the process, if a rank is late or has called
// another. So the ranks first announce it through the transport, which turns all that into errors.
#include <array>
#include <mutex>

#include "base/metrics.h"
#include "base/process.h"
#include "base/timeline.h"
#include "distributed/host_route.h"
#include "distributed/native_form.h"
#include "runtime/runtime.h"

namespace torch_pjrt::distributed {
namespace {

using hlo::Op;
using hlo::Ops;
using transport::Collective;
using SharedExecutable = std::shared_ptr<const pjrt::Executable>;

// Members in one process must run the very same executable, which is how its replicas know each
// other. The one that asks first compiles it.
class SharedPrograms {
 public:
  SharedExecutable find_or_compile(const ir::StandaloneCall& call, const Dims& devices,
                                   const std::string& text) {
    std::unique_lock lock(mutex_);
    std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Entry>& known = entries_[{devices, text}];
    std::shared_ptr<Entry> entry = known.lock();
    if (!entry) known = entry = std::make_shared<Entry>();
    lock.unlock();
    std::scoped_lock compiling(entry->mutex);
    if (!entry->executable) {
      const ScopedSpan span(Row::kDevice, "compile");
      entry->executable = call.client.compile_for(devices, text, call.compile_options);
      ++counter("CollectivesCompiled");
    }
    return {entry, &entry->executable};
  }

 private:
  struct Entry {
    std::mutex mutex;
    pjrt::Executable executable;
  };

  std::mutex mutex_;
  std::map<std::pair<Dims, std::string>, std::weak_ptr<Entry>> entries_;
};

SharedExecutable compile_replicas(const ir::StandaloneCall& call, const Dims& devices,
                                  const Type& operand, const std::function<Op(Op)>& body) {
  hlo::Builder builder;
  const Op result = body(builder.parameter(operand));
  static const NoDestructor<SharedPrograms> programs;
  return programs->find_or_compile(call, devices, builder.finish({result}));
}

// What a node does when it runs. Only the launcher uses it.
class Exchange {
 public:
  Exchange(Group group, Collective collective, NativeForm form, std::shared_ptr<Dims> devices)
      : group_(std::move(group)),
        announcement_(std::move(collective)),
        form_(std::move(form)),
        devices_(std::move(devices)) {
    announcement_.is_announcement = true;
  }

  pjrt::Buffer operator()(const ir::StandaloneCall& call) {
    static Counter& count = counter("NativeCollectives");
    const pjrt::Client& client = call.client;
    const int64_t width = agree_on_width(client);
    const Programs& programs = programs_for(call, width);
    client.memory().require(form_.received_type(width).bytes());
    const pjrt::Buffer widened =
        programs.widen ? resize(call, programs.widen, *call.operand) : pjrt::Buffer();
    // The last step that may fail on one rank only is behind.
    const int64_t number = group_.run(announcement_, nullptr, nullptr);
    const ScopedSpan span(Row::kCollectives, "run ", name_of(announcement_.kind));
    PJRT_Buffer* const sent = widened ? widened.get() : call.operand->get();
    pjrt::Buffer received = std::move(
        client.execute(*programs.exchange, {&sent, 1}, 1, {call.launches, launch_id(number)})[0]);
    ++count;
    return programs.narrow ? resize(call, programs.narrow, received) : std::move(received);
  }

 private:
  struct Programs {
    SharedExecutable exchange;
    // For a rank whose rows are narrower than another's.
    SharedExecutable widen;
    SharedExecutable narrow;
  };

  // Replicas find each other by it, so it is the same on every member, and never zero.
  int launch_id(int64_t number) const {
    CacheKey key = {group_.name_hash, number};
    append_list(key, group_.members);
    return static_cast<int>(CacheKeyHash()(key) % INT32_MAX + 1);
  }

  static pjrt::Buffer resize(const ir::StandaloneCall& call, const SharedExecutable& program,
                             const pjrt::Buffer& rows) {
    PJRT_Buffer* const operand = rows.get();
    return std::move(call.client.execute(*program, {&operand, 1}, 1, {call.launches})[0]);
  }

  // The first time in a group, the ranks also learn each other's devices, whose numbers follow
  // no order.
  int64_t agree_on_width(const pjrt::Client& client) {
    if (!devices_->empty() && announcement_.kind != transport::Kind::kAllToAll)
      return form_.width();
    group_.run(announcement_, nullptr, nullptr);
    using Facts = std::array<int64_t, 2>;
    const Facts own = {client.id(), form_.width()};
    std::vector<Facts> all(group_.members.size());
    group_.run({.kind = transport::Kind::kAllGather,
                .dtype = DType::kI64,
                .counts = Dims(all.size(), own.size())},
               own.data(), all.data());
    devices_->clear();
    int64_t width = 0;
    for (const auto& [device, their_width] : all) {
      devices_->push_back(device);
      width = std::max(width, their_width);
    }
    return width;
  }

  const Programs& programs_for(const ir::StandaloneCall& call, int64_t width) {
    constexpr size_t kMostWidths = 16;
    if (const auto found = by_width_.find(width); found != by_width_.end()) return found->second;
    Programs programs{compile_replicas(call, *devices_, form_.sent_type(width), [&](Op rows) {
      return form_.exchange(rows, range(0, std::ssize(*devices_)));
    })};
    if (const int64_t own = form_.width(); own != width) {
      const Dims here = {call.client.id()};
      programs.widen = compile_replicas(call, here, form_.sent_type(own),
                                        [&](Op rows) { return form_.with_width(rows, width); });
      programs.narrow = compile_replicas(call, here, form_.received_type(width),
                                         [&](Op rows) { return form_.with_width(rows, own); });
    }
    if (by_width_.size() == kMostWidths) by_width_.clear();
    return by_width_[width] = std::move(programs);
  }

  Group group_;
  Collective announcement_;
  NativeForm form_;
  std::shared_ptr<Dims> devices_;
  std::map<int64_t, Programs> by_width_;
};

class NativeRoute final : public HostRoute {
 public:
  using HostRoute::HostRoute;

  Nodes collective(const Collective& collective, const Arrays& arrays) override {
    const NativeForm form(collective, group().rank, std::ssize(group().members),
                          !runtime::Runtime::get().client().is_cpu());
    ir::Primitive middle{.name = name_of(collective.kind),
                         .operands = {ir::Geometry::contiguous(form.sent_type(form.width()))},
                         .results = {ir::Geometry::contiguous(form.received_type(form.width()))},
                         .lower = [form, members = group().members](ir::LoweringContext& context,
                                                                    const Ops& rows, const Ops&) {
                           if (context.builder.target.portable) form.check_portable();
                           return Ops{form.exchange(rows[0], members)};
                         }};
    middle.run_standalone = [exchange =
                                 std::make_shared<Exchange>(group(), collective, form, devices_)](
                                const ir::StandaloneCall& call) { return (*exchange)(call); };
    return around(std::move(middle), arrays, std::bind_front(&NativeForm::pack, form),
                  std::bind_front(&NativeForm::unpack, form));
  }

 private:
  // Empty until the first collective has run.
  std::shared_ptr<Dims> devices_ = std::make_shared<Dims>();
};

}  // namespace

std::unique_ptr<Route> native_route(const Group& group) {
  return std::make_unique<NativeRoute>(group);
}

}  // namespace torch_pjrt::distributed
