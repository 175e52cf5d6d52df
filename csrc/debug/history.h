// The programs that ran lately, to compare a new one with. Only the launcher uses it.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "debug/difference.h"

namespace torch_pjrt::debug {

class History {
 public:
  struct Nearest {
    int64_t number;
    Difference difference;
  };
  // Of those that are equally near, the one that ran last.
  std::optional<Nearest> nearest_to(const ir::Computation& computation) const;

  // Programs are relatives if they are made of the same kinds of op. Counts a compilation, and
  // returns how many of its relatives have been compiled since one of them was last reused.
  int64_t count_compilation(const ir::Computation& computation);
  void add(int64_t number, std::shared_ptr<const ir::Computation> computation);
  // False if the program has been forgotten.
  bool note_reuse(int64_t number);

 private:
  struct Entry {
    std::shared_ptr<const ir::Computation> computation;
    uint64_t family;
    uint64_t last_run;
  };

  std::map<int64_t, Entry> entries_;
  std::unordered_map<uint64_t, int64_t> compilations_in_a_row_;
  uint64_t runs_ = 0;
};

}  // namespace torch_pjrt::debug
