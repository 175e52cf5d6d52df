#include "runtime/program.h"

#include <algorithm>

#include "base/metrics.h"
#include "compile/inlining.h"
#include "runtime/lifetimes.h"

namespace torch_pjrt::runtime {
namespace {

bool has_node_of(const ir::Computation& computation, ir::Primitive::Kind kind) {
  return std::ranges::any_of(computation.graph.nodes,
                             [&](const ir::Node& node) { return node.primitive->kind == kind; });
}

}  // namespace

Program::Program(const trace::Cut& cut, compile::ScalarPlan plan, int64_t number, int64_t runs)
    : number_(number),
      plan_(std::move(plan)),
      computation_(std::make_shared<const ir::Computation>(plan_.bind(cut.computation()))),
      has_peers_(
          std::ranges::any_of(cut.graph.nodes, &ir::Primitive::has_peers, &ir::Node::primitive)),
      is_partitioned_(computation_->is_partitioned()),
      runs_(runs) {}

void Program::compile(compile::Executables& executables) {
  code_ = std::make_unique<CompiledCode>(executables, *computation_);
  runs_when_compiled_ = runs_;
  metric("ScratchBytes").add(code_->scratch_bytes());
}

const ir::Computation& Program::flat() {
  if (!flat_) {
    flat_ = has_node_of(*computation_, ir::Primitive::Kind::kCall)
                ? std::make_shared<const ir::Computation>(compile::inline_calls(*computation_, 0))
                : computation_;
  }
  return *flat_;
}

bool Program::can_be_interpreted() {
  return !is_partitioned_ &&
         (!has_peers_ || !has_node_of(flat(), ir::Primitive::Kind::kStandalone));
}

int64_t Program::bytes_to_interpret() {
  if (!bytes_to_interpret_) bytes_to_interpret_ = runtime::bytes_to_interpret(flat());
  return *bytes_to_interpret_;
}

bool Program::is_hot(int64_t more_runs) {
  // Most programs never run this often, and need no estimate.
  constexpr int64_t kFewestRuns = 4;
  if (runs_ + more_runs < kFewestRuns || runs_ < 2) return false;
  if (!estimate_) estimate_.emplace(flat().graph.nodes);
  return estimate_->is_hot_after(runs_ + more_runs);
}

const Replication* Program::replication(const trace::Cut& cut) {
  const auto is_replicated = [](const trace::Cut::Input& input) {
    return input.value->is_replicated;
  };
  if (!has_peers_ && std::ranges::none_of(cut.inputs, is_replicated)) return nullptr;
  std::vector<bool> inputs;
  for (const trace::Cut::Input& input : cut.inputs) inputs.push_back(is_replicated(input));
  if (!replication_ || replication_->inputs != inputs)
    replication_ = find_replication(flat(), std::move(inputs));
  return &*replication_;
}

}  // namespace torch_pjrt::runtime
