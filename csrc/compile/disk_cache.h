// Compiled programs, kept in a folder that any number of processes may share.
//
// An entry is one file, which appears by a rename and so is whole or absent. It holds its full key
// and a checksum, so one that is damaged or belongs to another key reads as absent.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace torch_pjrt::compile {

struct DiskCache {
  std::optional<std::string> find(const std::string& key) const;
  // Then removes the entries that were used longest ago, until the rest fit. Throws if it cannot.
  void store(const std::string& key, const std::string& program) const;

  std::filesystem::path folder;
  bool read_only = false;
  int64_t capacity_bytes = 0;
  // Part of every key.
  std::string context;
};

}  // namespace torch_pjrt::compile
