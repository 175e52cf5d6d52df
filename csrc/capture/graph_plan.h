// A graph plan is all that a later call of a compiled graph needs, if it has the same signature:
// one primitive, and how to make the call's outputs from its results.
#pragma once

#include <deque>
#include <functional>
#include <variant>

#include "capture/argument_layout.h"
#include "tensor/tensor.h"

namespace torch_pjrt::capture {

// Runs the function. Gives nothing if it failed, or did what a primitive would not repeat.
using TraceFunction = std::function<std::optional<Values>(const Values&)>;

// Geometry and flags, for making a tensor like another over a given storage.
struct TensorShape {
  TensorShape(const at::Tensor& tensor, int64_t origin_bytes)
      : geometry(tensor::geometry_of(tensor)),
        offset_bytes(tensor.storage_offset() * size_of(geometry.dtype) - origin_bytes),
        conjugated(tensor.is_conj()),
        negated(tensor.is_neg()) {}

  at::Tensor over(const c10::Storage& storage, int64_t origin_bytes) const {
    const int64_t size = size_of(geometry.dtype);
    TORCH_CHECK((origin_bytes + offset_bytes) % size == 0, "a view as ", name_of(geometry.dtype),
                " must start at a multiple of ", size, " bytes");
    at::Tensor tensor = tensor::tensor_over(storage, geometry);
    tensor.unsafeGetTensorImpl()->set_storage_offset((origin_bytes + offset_bytes) / size);
    if (conjugated) tensor._set_conj(true);
    if (negated) tensor._set_neg(true);
    return tensor;
  }

  ir::Geometry geometry;
  int64_t offset_bytes;
  bool conjugated;
  bool negated;
};

// Storages are numbered: first the windows, then the new ones.
struct GraphPlan {
  // An output is a constant, a view of a storage, one of the arguments, or an earlier output.
  struct View {
    size_t storage;
    TensorShape shape;
    // Whether autograd must know it as a view.
    bool is_tracked;
  };
  struct Argument {
    size_t position;
  };
  struct Output {
    size_t position;
  };

  ir::PrimitivePtr primitive;
  std::vector<size_t> reads;
  std::vector<size_t> writes;
  std::vector<int64_t> new_storage_bytes;
  std::vector<std::variant<c10::IValue, View, Argument, Output>> outputs;
  std::vector<size_t> written_arguments;
  mutable std::deque<trace::Storage> constants;
  int64_t random_keys = 0;
  // The scalars that follow those keys.
  std::vector<ir::Scalar> groups;
};

// Captures the function on stand-ins for the arguments, and notes in `written` which it writes.
// Null if it cannot be captured.
std::shared_ptr<const GraphPlan> plan_graph(const Values& arguments, const ArgumentLayout& layout,
                                            const TraceFunction& function, bool tracks_views,
                                            WrittenFlags& written);

}  // namespace torch_pjrt::capture
