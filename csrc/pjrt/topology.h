// Devices that a plugin compiles for without having them. It needs no client, and so no driver.
#pragma once

#include <string>

#include "pjrt/options.h"

struct PJRT_Api;
struct PJRT_TopologyDescription;

namespace torch_pjrt::pjrt {

class Topology {
 public:
  Topology(const std::string& library_path, const ClientOptions& options);
  Topology(const Topology&) = delete;
  Topology& operator=(const Topology&) = delete;
  ~Topology();

  // Compiles the program, and returns the bytes that it needs beside its inputs and outputs.
  int64_t compile(const std::string& stablehlo, const std::string& compile_options) const;

 private:
  const PJRT_Api* api_;
  PJRT_TopologyDescription* description_;
};

}  // namespace torch_pjrt::pjrt
