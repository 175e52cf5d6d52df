#include "graph/executables.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "graph/metrics.h"

namespace torch_pjrt::graph {
namespace {

// Each takes hundreds of megabytes, and XLA generates code on threads of its own.
constexpr size_t kMostCompilers = 4;

}  // namespace

std::vector<Executables::Shared> Executables::find_or_compile(const std::vector<Stage>& stages) {
  const auto compile = [&](const std::string& text) {
    return std::make_shared<const Compiler::Compiled>(compiler_.compile(text));
  };
  if (stages.size() == 1 && !stages[0].alone) return {compile(stages[0].text.stablehlo)};
  std::erase_if(by_text_, [](const auto& entry) { return entry.second.expired(); });
  std::map<std::string_view, Shared> found;
  std::vector<const std::string*> missing;
  for (const Stage& stage : stages) {
    if (stage.alone) continue;
    const std::string& text = stage.text.stablehlo;
    const auto [entry, is_new] = found.try_emplace(text, by_text_[text].lock());
    if (is_new && !entry->second) missing.push_back(&text);
  }
  std::ranges::sort(missing, std::greater(), &std::string::size);
  std::atomic<size_t> next = 0;
  const auto compile_missing = [&] {
    for (size_t i = next++; i < missing.size(); i = next++)
      found.at(*missing[i]) = compile(*missing[i]);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 <
         std::min({missing.size(), kMostCompilers, size_t{std::thread::hardware_concurrency()}})) {
    helpers.push_back(std::async(std::launch::async, compile_missing));
  }
  compile_missing();
  for (std::future<void>& helper : helpers) helper.get();
  counter("StagesCompiled") += std::ssize(missing);
  counter("StagesShared") +=
      std::ranges::count(stages, nullptr, &Stage::alone) - std::ssize(missing);

  for (const std::string* text : missing) by_text_[*text] = found.at(*text);
  std::vector<Shared> executables;
  for (const Stage& stage : stages)
    executables.push_back(stage.alone ? nullptr : found.at(stage.text.stablehlo));
  return executables;
}

}  // namespace torch_pjrt::graph
