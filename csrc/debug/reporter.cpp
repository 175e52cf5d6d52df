#include "debug/reporter.h"

#include <cstdio>
#include <fstream>
#include <iomanip>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "base/warnings.h"
#include "debug/graph_text.h"
#include "debug/wording.h"

namespace torch_pjrt::debug {
namespace {

using runtime::Program;
using trace::Cause;
using trace::Cut;

// Twice what a loop over fixed shapes can take.
constexpr int64_t kCompilationsBeforeWarning = 8;
constexpr int kEveryCut = 2;

void append_to(const std::string& path, const std::string& text) {
  if (path.empty()) {
    std::fwrite(text.data(), 1, text.size(), stderr);
    return;
  }
  std::ofstream file(path, std::ios::app);
  file << text;
  file.close();
  if (!file) warn_once(path, str_cat("cannot write the debugging output to ", path));
}

Finding why_not_donated(const Cut::Input& input, const Cut::Output& output,
                        const ir::Node& writer) {
  Finding finding{"not donated",
                  str_cat("a buffer of ", name_of(*input.value->type), " was overwritten by ",
                          op_and_site(writer), ", but "),
                  writer.site};
  if (input.donatable) {
    finding.message += "its new value is " + name_of(*output.value->type);
    return finding;
  }
  if (input.holders == 0) {
    finding.message += "XLA_ENABLE_PARAM_ALIASING has turned donation off";
    return finding;
  }
  std::set<std::string> holders;
  for (const trace::Sharing& sharing : input.sharings) {
    holders.insert((sharing.is_copy ? "the copy made" : "the tensor that was copied") +
                   at_site(sharing.site));
  }
  if (!input.sharings.empty()) finding.site = input.sharings.front().site;
  if (input.holders > std::ssize(input.sharings)) {
    holders.insert("a copy that was made while lines were not being noted, or a read in progress");
  }
  finding.message += "it is still held by " + join(holders, ", and by ", std::identity());
  return finding;
}

// A copy that is made and written on one line is how some out-of-place ops are built.
bool is_out_of_place(const Cut::Input& input, const ir::Node& writer) {
  return input.holders == 1 && input.sharings.size() == 1 && !input.sharings[0].is_copy &&
         input.sharings[0].site == writer.site;
}

// `cut` is as it was taken, and so still knows all that was overwritten.
std::vector<Finding> overwritten_but_not_donated(const Cut& cut) {
  std::map<ir::Ref, const Cut::Output*, std::greater<>> successors;
  std::set<ir::Ref> donated;
  for (const Cut::Output& output : cut.outputs) {
    if (output.predecessor == ir::kNoRef) continue;
    const Cut::Input& input = cut.inputs[~output.predecessor];
    successors[output.predecessor] = &output;
    if (input.donatable && *input.value->type == *output.value->type) {
      donated.insert(output.predecessor);
    }
  }
  std::vector<Finding> findings;
  for (const auto& [ref, output] : successors) {
    const ir::Node& writer = producer_of(cut.graph, output->ref);
    if (donated.contains(ref) || is_out_of_place(cut.inputs[~ref], writer)) continue;
    findings.push_back(why_not_donated(cut.inputs[~ref], *output, writer));
  }
  return findings;
}

// Those of one line and shape are told together.
std::vector<Finding> whole_arrays_of(const runtime::CompiledCode& code) {
  using Arrays = std::vector<runtime::CompiledCode::WholeArray>;
  std::vector<Finding> findings;
  const auto add = [&](const char* kind, const Arrays& arrays, const char* verb) {
    std::map<std::tuple<int64_t, Dims, std::string, const Site*>, int64_t> counts;
    for (const auto& [dims, op, site] : arrays) ++counts[{-product(dims), dims, op, site}];
    for (const auto& [array, count] : counts) {
      const auto& [size, dims, op, site] = array;
      findings.push_back(
          {kind,
           str_cat(counted(count, "array"), " of [", join(dims), "], ",
                   op.empty() ? "from before the program, first read" : verb + op, at_site(site)),
           site});
    }
  };
  add("replicated", code.replicated_arrays(), "made by ");
  try {
    add("gathered", code.gathered_arrays(), "for ");
  } catch (const pjrt::Error& error) {
    warn_once("gathers", str_cat("explain() cannot list gathers with this plugin: ", error.what()));
  }
  return findings;
}

std::string title_of(const Cut& cut, const Program* program) {
  const std::string name = program != nullptr ? str_cat("program ", program->number())
                                              : "a program that failed to compile";
  return str_cat(name, " (", counted(cut.graph.nodes.size(), "op"), ") ended because ",
                 cut.cause.text, at_site(cut.cause.site));
}

std::string cost_of(const Program& program) {
  const runtime::CompiledCode* code = program.code();
  if (code == nullptr) return "none yet, as it is interpreted";
  return str_cat(code->is_from_disk() ? "loaded from disk in " : "compiled in ", std::fixed,
                 std::setprecision(2), static_cast<double>(code->nanoseconds_to_make()) / 1e9,
                 " s");
}

}  // namespace

std::string format_finding(const std::string& kind, const std::string& message) {
  return str_cat(kind == "cut" || kind == "fallback" ? "" : "  ", kind, ": ", message, '\n');
}

Reporter::Reporter(Settings settings) : settings_(std::move(settings)) {
  if (settings_.explain_level > 0 || settings_.notes_sites) tracking_.emplace();
}

bool Reporter::is_explaining() const {
  return settings_.explain_level > 0 || Listener<Finding>::any();
}

void Reporter::on_cut(const Cut& cut) {
  not_donated_.clear();
  if (is_explaining() || !settings_.graph_file.empty()) {
    not_donated_ = overwritten_but_not_donated(cut);
  }
}

void Reporter::on_program(const Cut& cut, const Program* program,
                          const compile::Compiler& compiler) {
  const bool is_reused = program != nullptr && program->number() <= newest_program_;
  std::optional<Finding> compilation;
  if (is_reused) {
    if (!history_.note_reuse(program->number())) {
      history_.add(program->number(), program->computation());
    }
    if (program->is_freshly_compiled() && program->runs() != 0) {
      compilation = {
          "compilation",
          str_cat(cost_of(*program), ", after ", counted(program->runs(), "interpreted run")),
          cut.cause.site};
    }
  } else if (program != nullptr) {
    compilation = note_new_program(cut, *program);
  }
  if (is_explaining()) {
    std::vector<Finding> findings = {{"cut", title_of(cut, program), cut.cause.site}};
    if (compilation) findings.push_back(*compilation);
    findings.insert(findings.end(), not_donated_.begin(), not_donated_.end());
    if (program != nullptr && program->code() != nullptr &&
        (compilation || Listener<Finding>::any()))
      std::ranges::move(whole_arrays_of(*program->code()), std::back_inserter(findings));
    publish(findings, !compilation && is_reused);
  }
  if (settings_.graph_file.empty()) return;
  if (is_reused) {
    append_to(settings_.graph_file, str_cat("// again: ", title_of(cut, program), '\n'));
  } else {
    dump(cut, program, compiler);
  }
}

void Reporter::on_fallback(const std::string& op, const Site* site) {
  publish({{"fallback", str_cat(op, at_site(site), " has no lowering, and runs on the CPU"), site}},
          false);
}

std::optional<Finding> Reporter::note_new_program(const Cut& cut, const Program& program) {
  newest_program_ = program.number();
  const ir::Computation& computation = *program.computation();
  // The other cuts split a step into many programs, which may well be relatives.
  const bool ends_step = cut.cause.kind == Cause::kAsked || cut.cause.kind == Cause::kRead;
  const bool keeps_compiling =
      ends_step && program.code() != nullptr && !program.code()->is_from_disk() &&
      history_.count_compilation(computation) == kCompilationsBeforeWarning;
  std::optional<History::Nearest> nearest;
  if (keeps_compiling || is_explaining()) nearest = history_.nearest_to(computation);
  history_.add(program.number(), program.computation());
  if (keeps_compiling && nearest) {
    warn_once(
        "recompiling",
        str_cat("the xla device is recompiling step after step: ", kCompilationsBeforeWarning,
                " similar programs in a row were new. In the last, ", nearest->difference.text,
                ". ", settings_.remedy, "; torch_pjrt.explain() names the line"));
  }
  if (!is_explaining()) return std::nullopt;
  const std::string cost = cost_of(program);
  if (!nearest) return Finding{"compilation", cost + "; it is the first program", cut.cause.site};
  const Difference& difference = nearest->difference;
  return Finding{"compilation",
                 str_cat(cost, "; compared with program ", nearest->number, ", ", difference.text),
                 difference.site != nullptr ? difference.site : cut.cause.site};
}

void Reporter::publish(const std::vector<Finding>& findings, bool is_routine) const {
  for (const Finding& finding : findings) Listener<Finding>::publish(finding);
  if (settings_.explain_level < (is_routine ? kEveryCut : 1)) return;
  // In one write, so that the ranks' reports do not mingle.
  append_to(settings_.explain_file, join(findings, "", [&](const Finding& finding) {
              return settings_.explain_prefix + format_finding(finding.kind, finding.message);
            }));
}

void Reporter::dump(const Cut& cut, const Program* program,
                    const compile::Compiler& compiler) const {
  std::string text = str_cat("// ", title_of(cut, program), '\n');
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    const Cut::Input& input = cut.inputs[i];
    if (!input.donated_to) continue;
    text += str_cat("// input ", i, " is aliased to output ", *input.donated_to, ": ",
                    name_of(*input.value->type), " from ",
                    op_and_site(producer_of(cut.graph, cut.outputs[*input.donated_to].ref)), '\n');
  }
  for (const Finding& each : not_donated_) text += str_cat("// not donated: ", each.message, '\n');
  try {
    // What cannot be compiled has no HLO.
    const bool lacks_hlo = program == nullptr && settings_.graph_format == "hlo";
    const ir::Computation computation =
        program != nullptr ? *program->computation()
                           : compile::ScalarPlan(cut.graph, nullptr).bind(cut.computation());
    text += graph_text(lacks_hlo ? "stablehlo" : settings_.graph_format, computation,
                       compiler.client, compiler.options);
  } catch (const std::exception& error) {
    warn_once("dump", str_cat("a graph is missing from the dump: ", error.what()));
  }
  append_to(settings_.graph_file, text + '\n');
}

}  // namespace torch_pjrt::debug
