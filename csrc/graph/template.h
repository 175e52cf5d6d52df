// A template is what one call of an op does, for one signature. It is immutable, and shared by
// every node that repeats the call; what varies between them are operands, offsets and scalars.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>

#include "graph/geometry.h"
#include "hlo/builder.h"
#include "pjrt/client.h"

namespace torch_pjrt::graph {

// A number that rides on a node: the bits of an int64 or of a double.
struct Scalar {
  int64_t bits = 0;
  DType dtype = DType::kI64;
  // Expected to change from step to step, so it starts as a run-time input, not as a constant.
  bool moves = false;
  // Scalars of one nonzero family share a run-time input for as long as they have been equal.
  uint32_t family = 0;
};

// In a captured graph, the family of the scalars whose bits are the number of a random draw.
constexpr uint32_t kRandomDraw = std::numeric_limits<uint32_t>::max();

struct IndexError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What the templates of one program share while they write it.
class Emission {
 public:
  // Bad data must not fail a program, which would lose its donated inputs. So a template makes
  // such data harmless, and has `error` raised at the next read if any of `failed` is true.
  void raise_later(hlo::Op failed, std::exception_ptr error);

  hlo::Builder builder;
  // Whether each node is marked with its name and site.
  bool source_lines = false;
  // Threaded through the calls that must keep their order; absent until the first.
  hlo::Op order;
  // The last result that was written, which a fence waits for.
  hlo::Op latest;
  // Zero, or one more than the position in `errors` of the first check that failed.
  hlo::Op error_word;
  std::vector<std::exception_ptr> errors;
};

struct Body;
struct Compiler;

// What a node that runs alone is given.
struct Alone {
  const Compiler& compiler;
  // Null if it has none.
  const pjrt::Buffer* operand;
  Dims scalars;
};

struct Template {
  using Emit =
      std::function<hlo::Ops(Emission&, const hlo::Ops& operands, const hlo::Ops& scalars)>;

  std::string name;
  // `emit` gets and gives plain arrays of these sizes; the graph sees to the strides.
  std::vector<Geometry> operands;
  std::vector<Geometry> results;
  Emit emit;

  // If set, `emit` only starts the work. This gets what it returned and gives the results, just
  // before the first is used or at the end of the program.
  std::function<hlo::Ops(Emission&, const hlo::Ops& started)> finish;
  // If set, the node has an effect, and runs even if its results are dropped. This is told the
  // reason when it cannot run.
  std::function<void(const std::string&)> abandon;

  // If set, the node is a stage by itself, which this runs on the launcher, and `emit` is only for
  // showing it. It has an effect, and at most one operand and one result. They are flat, and only
  // nodes made for the purpose touch them.
  std::function<pjrt::Buffer(const Alone&)> run_alone;

  // Effects of one group are called in the same order on all its ranks.
  std::optional<int64_t> group;

  // The graph that `emit` writes, if it was captured.
  std::shared_ptr<const Body> body;
  // The result is the operands, joined along some axis.
  bool concatenates = false;
  bool is_fence = false;
  // How many ops it stands for.
  int64_t length = 1;
  // The bytes of all the arrays inside a captured graph.
  int64_t inner_bytes = 0;
  int64_t id = next_id();

 private:
  static int64_t next_id();
};

using TemplatePtr = std::shared_ptr<const Template>;

}  // namespace torch_pjrt::graph
