#include "debug/graph_text.h"

#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <system_error>

#include "base/text.h"
#include "compile/program_text.h"
#include "debug/wording.h"

namespace torch_pjrt::debug {
namespace {

namespace fs = std::filesystem;
using ir::Computation;
using ir::Geometry;
using ir::Node;
using ir::Ref;

// As HLO writes it: "f32[2,3]".
std::string short_text_of(const Type& type) {
  constexpr std::array kNames = {"pred", "s8",  "s16",  "s32", "s64", "u8",  "u16", "u32",
                                 "u64",  "f16", "bf16", "f32", "f64", "c64", "c128"};
  return str_cat(kNames.at(static_cast<size_t>(type.dtype)), '[',
                 join(type.dims, ",", [](int64_t dim) { return std::to_string(dim); }), ']');
}

// The inputs come first.
std::string label_of(const Computation& computation, Ref ref) {
  return str_cat('%', ir::is_input(ref) ? ~ref : std::ssize(computation.inputs) + ref);
}

Geometry geometry_of(const Computation& computation, Ref ref) {
  if (ir::is_input(ref)) return Geometry::contiguous(computation.inputs[~ref].type);
  const Node& node = producer_of(computation.graph, ref);
  return node.primitive->results[ref - node.first_result];
}

// Views are no ops: each operand says how it is read, if not as it was written.
std::string operand_text(const Computation& computation, const Node& node, size_t index) {
  const Ref ref = computation.graph.operands_of(node)[index];
  const Geometry written = geometry_of(computation, ref);
  const Geometry& view = node.primitive->operands[index];
  const int64_t offset = computation.graph.scalars_of(node)[index].bits;
  std::string text = label_of(computation, ref);
  if (view.type() == written.type() && view.strides == written.strides && offset == 0) return text;
  text += " as " + short_text_of(view.type());
  if (view.strides != Geometry::contiguous(view.type()).strides) {
    text += str_cat(" strides [", join(view.strides), ']');
  }
  return offset == 0 ? text : str_cat(text, " from ", offset);
}

std::string result_types_of(const Node& node) {
  const std::string types = join(node.primitive->results, ", ", [](const Geometry& result) {
    return short_text_of(result.type());
  });
  return node.primitive->results.size() == 1 ? types : '(' + types + ')';
}

std::string as_text(const Computation& computation) {
  std::unordered_map<Ref, std::string> roots;
  for (size_t i = 0; i < computation.outputs.size(); ++i)
    roots[computation.outputs[i].ref] += str_cat(", ROOT=", i);
  std::string text = "IR {\n";
  for (Ref i = 0; i < std::ssize(computation.inputs); ++i) {
    text +=
        str_cat("  ", label_of(computation, ~i), " = ", short_text_of(computation.inputs[i].type),
                " xla::device_data()", roots[~i], '\n');
  }
  for (const Node& node : computation.graph.nodes) {
    const Dims results = range(node.first_result, node.end_result());
    const size_t operand_count = node.primitive->operands.size();
    text +=
        str_cat("  ", join(results, ", ", [&](Ref ref) { return label_of(computation, ref); }),
                results.empty() ? "" : " = ", result_types_of(node), ' ', node.primitive->name, '(',
                join(range(0, operand_count), ", ",
                     [&](size_t index) { return operand_text(computation, node, index); }),
                ')');
    if (const auto numbers = computation.graph.scalars_of(node).subspan(operand_count);
        !numbers.empty()) {
      text +=
          str_cat(", numbers=(",
                  join(numbers, ", ", [](const ir::Scalar& each) { return text_of(each); }), ')');
    }
    if (const Site* site = node.site) {
      text += str_cat(", location=", site->function, '@', site->file, ':', site->line);
    }
    for (Ref ref : results) text += roots[ref];
    text += '\n';
  }
  return text + "}\n";
}

std::string as_dot(const Computation& computation) {
  const auto vertex_of = [&](Ref ref) {
    if (ir::is_input(ref)) return str_cat("input", ~ref);
    return str_cat("op", &producer_of(computation.graph, ref) - computation.graph.nodes.data());
  };
  const auto vertex = [](const std::string& name, const char* shape, const std::string& label) {
    return str_cat("  ", name, " [shape=", shape, ", label=", std::quoted(label), "];\n");
  };
  std::string text = "digraph program {\n";
  for (Ref i = 0; i < std::ssize(computation.inputs); ++i) {
    const Computation::Input& input = computation.inputs[i];
    text += vertex(vertex_of(~i), "ellipse", str_cat("input ", i, ": ", short_text_of(input.type)));
    if (!input.donated_to) continue;
    text +=
        str_cat("  input", i, " -> output", *input.donated_to, " [style=dashed, label=aliased];\n");
  }
  for (size_t i = 0; i < computation.graph.nodes.size(); ++i) {
    const Node& node = computation.graph.nodes[i];
    text += vertex(str_cat("op", i), "box", str_cat(result_types_of(node), ' ', op_and_site(node)));
    for (Ref ref : computation.graph.operands_of(node))
      text += str_cat("  ", vertex_of(ref), " -> op", i, ";\n");
  }
  for (size_t i = 0; i < computation.outputs.size(); ++i) {
    text += vertex(str_cat("output", i), "ellipse", str_cat("output ", i));
    text += str_cat("  ", vertex_of(computation.outputs[i].ref), " -> output", i, ";\n");
  }
  return text + "}\n";
}

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(fs::temp_directory_path() / "torch-pjrt-hlo-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), path_);
    }
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// The C API gives HLO only as a protobuf, but the compiler can be asked to dump its input.
std::string as_hlo(const std::string& stablehlo, const pjrt::Client& client,
                   pjrt::Options overrides) {
  const TemporaryFolder folder;
  overrides["xla_dump_to"] = folder.path();
  overrides["xla_dump_hlo_as_text"] = true;
  overrides["xla_backend_optimization_level"] = int64_t{0};
  client.compile(stablehlo, overrides);
  for (const fs::directory_entry& file : fs::directory_iterator(folder.path())) {
    if (file.path().native().ends_with(".before_optimizations.txt")) {
      return str_cat(std::ifstream(file.path()).rdbuf());
    }
  }
  throw pjrt::Error("the PJRT plugin did not write the program's HLO when it was asked to");
}

}  // namespace

std::string graph_text(const std::string& format, const Computation& computation,
                       const pjrt::Client& client, const compile::CompileOptions& options) {
  if (format == "text") return as_text(computation);
  if (format == "dot") return as_dot(computation);
  std::string stablehlo = write_program(computation, options).stablehlo;
  if (format == "stablehlo") return stablehlo;
  if (format == "hlo") return as_hlo(stablehlo, client, options.overrides);
  throw std::invalid_argument(str_cat("expected text, dot, stablehlo or hlo, got ", format));
}

}  // namespace torch_pjrt::debug
