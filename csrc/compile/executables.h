// Stages that are written alike share an executable, for as long as some program has it.
#pragma once

#include <atomic>
#include <unordered_map>

#include "compile/compiler.h"
#include "compile/program_text.h"

namespace torch_pjrt::compile {

// Is told when the current device begins to compile, and when it ends.
inline std::atomic<void (*)(bool is_compiling)> on_compiling = nullptr;

class Executables {
 public:
  using Shared = std::shared_ptr<const Compiler::Compiled>;

  explicit Executables(const Compiler& compiler) : compiler_(compiler) {}

  const Compiler& compiler() const { return compiler_; }
  // One for each text, null for an empty one. Those that are new are compiled side by side.
  std::vector<Shared> find_or_compile(const std::vector<ProgramText>& texts);

 private:
  const Compiler& compiler_;
  std::unordered_map<std::string, std::weak_ptr<const Compiler::Compiled>> by_text_;
};

}  // namespace torch_pjrt::compile
