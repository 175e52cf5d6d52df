// Tells the user what the device did: to explain(), to a log, in dumps, and by warning of a loop
// that never stops compiling. With all of that off, it only keeps the history.
#pragma once

#include <optional>
#include <string>

#include "base/listener.h"
#include "debug/history.h"
#include "runtime/observer.h"

namespace torch_pjrt::debug {

struct Finding {
  // "cut", "compilation", "not donated" or "fallback".
  std::string kind;
  std::string message;
  const Site* site;
};

// A line of a report, indented if it belongs to the cut before it.
std::string format_finding(const std::string& kind, const std::string& message);

// As torch_pjrt.debugging.Debugging describes them.
struct Settings {
  int explain_level = 0;
  std::string explain_file;
  std::string explain_prefix;
  std::string graph_file;
  std::string graph_format;
  bool notes_sites = false;
  std::string remedy;
};

class Reporter final : public runtime::Observer {
 public:
  explicit Reporter(Settings settings);

  void on_cut(const trace::Cut& cut) override;
  void on_program(const trace::Cut& cut, const runtime::Program* program,
                  const compile::Compiler& compiler) override;
  void on_fallback(const std::string& op, const Site* site) override;

 private:
  bool is_explaining() const;
  std::optional<Finding> note_new_program(const trace::Cut& cut, const runtime::Program& program);
  void publish(const std::vector<Finding>& findings, bool is_routine) const;
  void dump(const trace::Cut& cut, const runtime::Program* program,
            const compile::Compiler& compiler) const;

  Settings settings_;
  std::optional<SiteTracking> tracking_;
  History history_;
  int64_t newest_program_ = 0;
  // The findings of on_cut, kept for the on_program that follows.
  std::vector<Finding> not_donated_;
};

}  // namespace torch_pjrt::debug
