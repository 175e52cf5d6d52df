// Records a function once, on a tape of its own, and makes one template of it.
#pragma once

#include <map>

#include "base/devices.h"
#include "graph/tape.h"

namespace torch_pjrt::graph {

// The function did something that a template cannot repeat, such as reading a value.
struct NotCapturable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// While it lives, this thread's new storages belong to its tape, and this thread's ops go there.
class Capture {
 public:
  Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  static Capture* current();
  // Throws NotCapturable, for the reason given, if this thread is capturing.
  static void refuse(const char* what);

  int device() const { return device_; }
  Tape& tape() { return *tape_; }

  // Each fills all of `storage`. Operands and scalars are numbered in the order they are added.
  void add_operand(Storage& storage, const Type& type);
  void add_scalar(Storage& storage, DType dtype);
  // A scalar that stands for the next random key of whichever call the template serves.
  Scalar draw_random_key();
  // Whether one of those storages has been written since.
  bool is_changed(Storage& storage);

  struct Result {
    Storage* storage;
    Type type;
  };
  struct Captured {
    // Its operands are those added, then `constants`. Its scalars are those added, then the keys.
    TemplatePtr pattern;
    std::vector<ValuePtr> constants;
    int64_t random_keys;
  };
  Captured finish(const std::string& name, const std::vector<Result>& results);

 private:
  ValuePtr add_placeholder(Storage& storage, const Type& type);

  Capture* outer_;
  int device_ = current_device;
  std::shared_ptr<Tape> tape_ = std::make_shared<Tape>();
  std::optional<Recording> finished_;
  std::vector<ValuePtr> operands_;
  std::vector<ValuePtr> scalars_;
  std::map<const Storage*, ValuePtr> first_values_;
  int64_t random_keys_ = 0;
};

// Templates captured under an earlier number may refer to something that is gone, like a group.
int64_t capture_generation();
void invalidate_captures();

}  // namespace torch_pjrt::graph
