// Records a function once, on a tape of its own, and makes a computation of it.
#pragma once

#include <map>

#include "base/devices.h"
#include "trace/tape.h"

namespace torch_pjrt::trace {

// The function did something that a primitive cannot repeat, such as reading a value.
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
  // A scalar that stands for the next random key of whichever call the primitive serves.
  ir::Scalar draw_random_key();
  // From now on a storage from outside may be read. Each is one more operand, whose value, as it is
  // on `outside` now, is added to `closure`.
  void allow_closure(Tape& outside, std::vector<Held>& closure);
  // Whether one of those storages has been written since.
  bool is_changed(Storage& storage);

  struct Result {
    Storage* storage;
    Type type;
  };
  struct Captured {
    // A call of the body. Operands and results are contiguous, but for those that are given.
    ir::PrimitivePtr primitive(std::string name, std::vector<ir::Geometry> operands = {},
                               std::vector<ir::Geometry> results = {}) const;
    // Adds a parameter for each process group, so that the body serves every group of the same
    // ranks. Returns their values.
    std::vector<ir::Scalar> make_groups_parameters();

    // Its inputs are the operands, then `constants`. Its parameters are the scalars, then the keys.
    std::shared_ptr<const ir::Computation> body;
    std::vector<ValuePtr> constants;
    int64_t random_keys;
  };
  Captured finish(const std::vector<Result>& results);

 private:
  ir::Scalar add_parameter(DType dtype);
  Cut take_cut(const std::vector<Result>& results);

  Capture* outer_;
  int device_ = current_device;
  std::shared_ptr<Tape> tape_ = std::make_shared<Tape>();
  std::optional<Recording> finished_;
  std::vector<ValuePtr> operands_;
  std::vector<DType> parameters_;
  std::map<const Storage*, ValuePtr> first_values_;
  int64_t random_keys_ = 0;
  std::map<const Storage*, Storage> stand_ins_;
};

// Templates captured under an earlier number may refer to something that is gone, like a group.
int64_t capture_generation();
void invalidate_captures();

}  // namespace torch_pjrt::trace
