// Stages that are written alike share an executable, for as long as some program has it.
#pragma once

#include <unordered_map>

#include "graph/stages.h"

namespace torch_pjrt::graph {

class Executables {
 public:
  using Shared = std::shared_ptr<const Compiler::Compiled>;

  explicit Executables(const Compiler& compiler) : compiler_(compiler) {}

  const Compiler& compiler() const { return compiler_; }
  // One for each stage, null for a lone node. Those that are new are compiled side by side.
  std::vector<Shared> find_or_compile(const std::vector<Stage>& stages);

 private:
  const Compiler& compiler_;
  std::unordered_map<std::string, std::weak_ptr<const Compiler::Compiled>> by_text_;
};

}  // namespace torch_pjrt::graph
