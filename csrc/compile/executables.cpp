#include "compile/executables.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "base/metrics.h"

namespace torch_pjrt::compile {
namespace {

// Each takes hundreds of megabytes, and XLA generates code on threads of its own.
constexpr size_t kMostCompilers = 4;

struct CompilingScope {
  CompilingScope() { report(true); }
  CompilingScope(const CompilingScope&) = delete;
  CompilingScope& operator=(const CompilingScope&) = delete;
  ~CompilingScope() { report(false); }

  static void report(bool is_compiling) {
    if (const auto notify = on_compiling.load()) notify(is_compiling);
  }
};

}  // namespace

std::vector<Executables::Shared> Executables::find_or_compile(
    const std::vector<ProgramText>& texts) {
  const CompilingScope compiling;
  const auto compile = [&](const std::string& text) {
    return std::make_shared<const Compiler::Compiled>(
        compiler_.compile(text, texts[0].is_partitioned));
  };
  const auto is_given = [](const ProgramText& text) { return !text.stablehlo.empty(); };
  if (texts.size() == 1 && is_given(texts[0])) return {compile(texts[0].stablehlo)};
  std::erase_if(by_text_, [](const auto& entry) { return entry.second.expired(); });
  std::map<std::string_view, Shared> found;
  std::vector<const std::string*> missing;
  for (const ProgramText& each : texts) {
    if (!is_given(each)) continue;
    const std::string& text = each.stablehlo;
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
  counter("StagesShared") += std::ranges::count_if(texts, is_given) - std::ssize(missing);

  for (const std::string* text : missing) by_text_[*text] = found.at(*text);
  std::vector<Shared> executables;
  for (const ProgramText& text : texts)
    executables.push_back(is_given(text) ? found.at(text.stablehlo) : nullptr);
  return executables;
}

}  // namespace torch_pjrt::compile
