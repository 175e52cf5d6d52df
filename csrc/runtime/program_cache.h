// The programs of one device, by their cuts' keys. Only the launcher uses it.
#pragma once

#include <unordered_map>

#include "runtime/program.h"

namespace torch_pjrt::runtime {

class ProgramCache {
 public:
  ProgramCache(compile::Executables& executables, size_t capacity)
      : executables_(executables), capacity_(capacity) {}

  // Makes the program on a miss, and compiles it if `choice` has it so. The reference lasts until
  // the next call.
  Program& program_for(const trace::Cut& cut, ExecutorChoice choice);
  void clear() { entries_.clear(); }
  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    Program program;
    uint64_t last_use;
  };

  void compile_if_due(Program& program, const trace::Cut& cut, ExecutorChoice choice);
  void evict_oldest();
  void make_room_for_program(const trace::Cut& cut);
  void make_room_for_code(const trace::Cut& cut);

  compile::Executables& executables_;
  size_t capacity_;
  // A low estimate, since counting them is slow.
  int64_t spare_mappings_ = 0;
  std::unordered_map<CacheKey, Entry, CacheKeyHash> entries_;
  // The nodes of the programs that have been made since the uncompiled ones were last thinned out.
  size_t new_nodes_ = 0;
  uint64_t uses_ = 0;
  int64_t made_ = 0;
};

}  // namespace torch_pjrt::runtime
