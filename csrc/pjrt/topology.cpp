#include "pjrt/topology.h"

#include <dlfcn.h>

#include "pjrt/api.h"

namespace torch_pjrt::pjrt {

Topology::Topology(const std::string& library_path, const ClientOptions& options)
    : api_(api_of(dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL), library_path)) {
  PJRT_CALL(api_, PJRT_Plugin_Initialize, .extension_start = nullptr);
  const std::vector<PJRT_NamedValue> values = named_values(options);
  description_ = PJRT_CALL(api_, PJRT_TopologyDescription_Create, .topology_name = "",
                           .create_options = values.data(), .num_options = values.size())
                     .topology;
}

Topology::~Topology() {
  release([&] { PJRT_CALL(api_, PJRT_TopologyDescription_Destroy, .topology = description_); });
}

int64_t Topology::compile(const std::string& stablehlo, const std::string& compile_options) const {
  const PJRT_Program program = program_of(stablehlo);
  const auto executable =
      owned(api_, PJRT_CALL(api_, PJRT_Compile, .topology = description_, .program = &program,
                            .compile_options = compile_options.data(),
                            .compile_options_size = compile_options.size())
                      .executable);
  return PJRT_CALL(api_, PJRT_Executable_GetCompiledMemoryStats, .executable = executable.get())
      .temp_size_in_bytes;
}

}  // namespace torch_pjrt::pjrt
