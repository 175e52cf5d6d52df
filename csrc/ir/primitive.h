// A primitive is what one call of an op does, for one signature. It is immutable, and shared by
// every node that repeats the call; what varies between them are operands, offsets and scalars.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ir/evaluation.h"
#include "ir/geometry.h"
#include "ir/lowering_context.h"
#include "pjrt/client.h"

namespace torch_pjrt::ir {

struct Computation;

// What a node does to the world, apart from giving results. It runs even if those are dropped.
struct Effect {
  // Is told the reason, and the node's scalars, when it will never run or finish.
  std::function<void(const std::string&, std::span<const Scalar>)> abandon;
  // Whether the last scalar is a process group, all of whose ranks call such nodes in one order.
  bool is_ordered_in_group = false;
  // False in a group of one.
  bool has_peers = true;
};

// The arguments of a node that runs outside any executable.
struct StandaloneCall {
  const pjrt::Client& client;
  const pjrt::Options& compile_options;
  // Where an accelerator's launches are noted, in place of being awaited.
  pjrt::Events* launches;
  // Null if it has none.
  const pjrt::Buffer* operand;
  Dims scalars;
};

struct Primitive {
  enum class Kind : uint8_t {
    kCompute,
    // The result is the operands joined along some axis, or a copy of the only one.
    kConcatenate,
    // It runs `body`, whose inputs are the operands and whose parameters are the scalars.
    kCall,
    // The result is the operand, but the compiler may not know that, or move anything across it.
    kFence,
    // `lower` only starts the work. `finish` gets what that returned and gives the results, just
    // before the first is used or at the end of the function.
    kAsync,
    // It is a stage by itself, which `run_standalone` runs; `lower` is only for showing it. It has
    // at most one operand and one result, both flat, which only nodes made for the purpose touch.
    kStandalone,
  };
  // Gets and gives plain arrays of the geometries' sizes; the graph sees to the strides.
  using Lower =
      std::function<hlo::Ops(LoweringContext&, const hlo::Ops& operands, const hlo::Ops& scalars)>;

  // Returns false to decline, with the operands unchanged. The node is then compiled by itself.
  using Evaluate = std::function<bool(Evaluation&)>;

  bool has_effect() const { return effect.has_value(); }
  bool has_peers() const { return effect && effect->has_peers; }
  // Tells the effect, if there is one, that it will never run.
  void abandon(const std::string& reason, std::span<const Scalar> scalars) const;

  std::string name;
  Kind kind = Kind::kCompute;
  std::vector<Geometry> operands;
  std::vector<Geometry> results;
  Lower lower;
  std::optional<Effect> effect;
  // Without it, the primitive always declines. A call needs none, as its body is inlined.
  Evaluate evaluate;
  // Evaluating and compiling give the same bits, as when it only moves data.
  bool is_exact = false;
  // Its evaluation writes over spare operands of its results' sizes, and so takes no new memory.
  bool works_in_place = false;
  // Its result is its operands' bytes in order, and its evaluation skips those that lie there.
  bool is_join = false;

  // It has float64 arrays, which intern() sees, or its arithmetic needs that type.
  bool needs_doubles = false;

  // What it says to the partitioner. But for kWithin, that is `sharding`, of its stored result, or
  // of its operand for kToShard. kWithin is for one whose body has a mark.
  enum class Marking : uint8_t { kNone, kConstraint, kToShard, kFromShard, kWithin };
  Marking marking = Marking::kNone;
  Sharding sharding;

  // Each of these belongs to one kind.
  std::shared_ptr<const Computation> body;
  std::function<hlo::Ops(LoweringContext&, const hlo::Ops& started)> finish;
  std::function<pjrt::Buffer(const StandaloneCall&)> run_standalone;

  // For a matmul, a convolution or attention: roughly how many there are.
  int64_t multiplications = 0;
  // How many ops it stands for, and the bytes of all the arrays inside its body.
  int64_t length = 1;
  int64_t inner_bytes = 0;

  // intern() sets these. Primitives of equal content have equal fingerprints. The id is never used
  // for another primitive, so comparing ids is comparing contents.
  uint64_t fingerprint = 0;
  int64_t id = 0;
  // Likewise: a hash of the name alone, and the bytes that it reads and writes.
  uint64_t name_hash = 0;
  int64_t traffic = 0;
};

using PrimitivePtr = std::shared_ptr<const Primitive>;

// Returns the one live primitive with this content: its name, kind and geometries, and
// `attributes`, which must tell all else that decides what it does. A cached program keeps its
// primitives alive, so a call that another cache has forgotten still finds that program.
PrimitivePtr intern(Primitive primitive, CacheKey attributes = {});

}  // namespace torch_pjrt::ir
