// The first of these that serves gives the answer:
//   1. the CPU's kernel on a miniature of the call, if the results' sizes are the arguments' own;
//   2. a shape rule, for a convolution;
//   3. for a large call, the meta kernel's sizes, with the miniature's dtypes and layouts;
//   4. the CPU's kernel at full size. This is also what raises, before any arithmetic is done.
#include "dispatch/probe.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "cpu/aten.h"
#include "dispatch/convolution_shapes.h"
#include "dispatch/cpu_run.h"
#include "dispatch/miniature.h"
#include "pjrt/memory.h"
#include "tensor/tensor.h"

namespace torch_pjrt::dispatch {
namespace {

using ir::Geometry;

// Up to this many elements, the CPU's kernel is quicker than a meta kernel written in Python.
constexpr int64_t kLargestFullProbe = int64_t{1} << 17;

// Zeros that take no memory until they are written.
at::Tensor untouched_bytes(int64_t count) {
  void* data = std::calloc(std::max<int64_t>(count, 1), 1);
  TORCH_CHECK(data != nullptr, "DefaultCPUAllocator: can't allocate memory");
  at::Tensor bytes = at::empty({0}, at::kByte);
  const c10::Storage storage(c10::Storage::use_byte_size_t(), count,
                             {data, data, &std::free, at::kCPU}, c10::GetCPUAllocator(), true);
  return bytes.set_(storage, 0, {count}, {1});
}

// Some kernels take an expanded tensor for a dense one, so there is room for either.
int64_t room_for(const Geometry& view) {
  return std::max(view.extent, product(view.sizes) * size_of(view.dtype));
}

at::Tensor stand_in_over(const at::Tensor& bytes, int64_t offset, const Geometry& view, bool ones) {
  at::Tensor tensor = at::empty({0}, tensor::to_scalar_type(view.dtype));
  if (ones) tensor.set_(bytes.storage()).fill_(1);
  return tensor.set_(bytes.storage(), offset, view.sizes, view.strides);
}

at::Tensor stand_in_for(const Geometry& view, bool ones) {
  return stand_in_over(untouched_bytes(room_for(view)), 0, view, ones);
}

// A miniature's warning about resizing would have the wrong shapes. LoweredOp gives the right one.
class WithoutResizeWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (warning.msg().find("was resized") == std::string::npos) outer_->process(warning);
  }

 private:
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// `restore` gives the true geometry of a tensor that the run has made or resized.
CallShapes shapes_of(const CpuRun& run, c10::function_ref<Geometry(const at::Tensor&)> restore,
                     c10::function_ref<Dims(const at::Tensor&)> sizes_in_run) {
  CallShapes shapes;
  for (const auto& [original, stand_in, argument] : run.pairs()) {
    const bool is_resized = stand_in.sizes() != c10::IntArrayRef(sizes_in_run(original));
    shapes.arguments.push_back({argument->is_out(), is_resized});
    shapes.geometries.push_back(is_resized ? restore(stand_in) : tensor::geometry_of(original));
  }
  for (const c10::IValue& returned : run.returns()) {
    std::optional<size_t>& tensor = shapes.returns.emplace_back();
    if (!returned.isTensor() || !returned.toTensor().defined()) continue;
    tensor = run.position_of(returned.toTensor()).value_or(shapes.geometries.size());
    if (tensor == shapes.geometries.size())
      shapes.geometries.push_back(restore(returned.toTensor()));
  }
  return shapes;
}

CallShapes shapes_of(const CpuRun& run) {
  return shapes_of(run, tensor::geometry_of,
                   [](const at::Tensor& tensor) { return tensor.sizes().vec(); });
}

CallShapes probe_at_full_size(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                              bool ones) {
  const auto stand_in = [&](const at::Tensor& tensor, const c10::Argument& /*argument*/) {
    return stand_in_for(tensor::geometry_of(tensor), ones);
  };
  try {
    return shapes_of({op, values, stand_in, at::detail::createCPUGenerator()});
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(
        OutOfMemoryError, error.msg().find("DefaultCPUAllocator") == std::string::npos,
        pjrt::OutOfMemory(c10::str("the tensors of ", op.operator_name(), " are too large"))
            .what());
    throw;
  }
}

// Nothing if the CPU refuses it, unless it has no kernel for the dtype at any size.
std::optional<CallShapes> probe_miniature(const c10::OperatorHandle& op, const Miniature& miniature,
                                          bool ones) {
  const auto stand_in = [&](const at::Tensor& tensor, const c10::Argument& /*argument*/) {
    return stand_in_for(miniature.shrunk(tensor::geometry_of(tensor)), ones);
  };
  const WithoutResizeWarnings quiet;
  try {
    return shapes_of(
        {op, miniature.values(), stand_in, at::detail::createCPUGenerator()},
        [&](const at::Tensor& tensor) { return miniature.restored(tensor::geometry_of(tensor)); },
        [&](const at::Tensor& tensor) {
          return miniature.shrunk(tensor::geometry_of(tensor)).sizes;
        });
  } catch (const c10::NotImplementedError&) {
    throw;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::optional<CallShapes> probe_meta(const c10::OperatorHandle& op,
                                     c10::ArrayRef<c10::IValue> values) {
  const auto stand_in = [](const at::Tensor& tensor, const c10::Argument& /*argument*/) {
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
  };
  try {
    return shapes_of({op, values, stand_in, std::nullopt});
  } catch (const std::exception&) {  // The CPU has the last word.
    return std::nullopt;
  }
}

// The sizes of a plain `cat`, whose miniature has passed. Its meta kernel is slow to load.
std::optional<CallShapes> with_joined_size(CallShapes shapes, c10::ArrayRef<c10::IValue> values) {
  if (values.size() != 2) return std::nullopt;
  Geometry& result = shapes.geometries.back();
  Dims sizes = result.sizes;
  const int64_t axis = c10::maybe_wrap_dim(values[1].toInt(), std::ssize(sizes));
  sizes[axis] = 0;
  for (const at::Tensor& part : values[0].toTensorVector()) {
    if (part.dim() == std::ssize(sizes)) sizes[axis] += part.size(axis);
  }
  result = resized(result, sizes);
  return shapes;
}

void take_layouts(CallShapes& shapes, const CallShapes& miniature) {
  if (shapes.returns != miniature.returns) return;
  for (size_t i = shapes.arguments.size(); i < shapes.geometries.size(); ++i) {
    const Geometry& model = miniature.geometries[i];
    Geometry& result = shapes.geometries[i];
    const auto is_long = [](int64_t size) { return size > 1; };
    if (std::ranges::equal(model.sizes, result.sizes, {}, is_long, is_long))
      result = resized(model, result.sizes);
  }
}

void take_memory_format(CallShapes& shapes, const at::Tensor& self) {
  if (shapes.geometries.size() == shapes.arguments.size()) return;
  Geometry& result = shapes.geometries.back();
  result = tensor::geometry_of(at::detail::empty_meta(
      result.sizes, tensor::to_scalar_type(result.dtype), self.suggest_memory_format()));
}

// An estimate of the work: the elements of the arguments, times any sizes given as numbers.
bool is_large(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  double elements = 0;
  double largest_number = 1;
  for (size_t i = 0; i < values.size(); ++i) {
    map_tensors(values[i], [&](const at::Tensor& tensor) {
      elements += static_cast<double>(tensor.numel());
      return tensor;
    });
    for (int64_t size : sizes_in(op.schema().arguments()[i], values[i]))
      largest_number = std::max(largest_number, static_cast<double>(size));
  }
  return std::max(elements, std::sqrt(elements) * largest_number) > kLargestFullProbe;
}

bool keeps_sizes(const c10::OperatorHandle& op, const ops::Traits* traits) {
  return traits != nullptr ? !traits->derives_sizes : op.hasTag(at::Tag::pointwise);
}

// Stand-ins for a miniature, of which those that overlap what is written share one buffer.
class OverlappingStandIns {
 public:
  OverlappingStandIns(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                      const Miniature& miniature, bool ones)
      : miniature_(miniature), ones_(ones) {
    std::vector<at::Tensor> all;
    std::vector<at::Tensor> written;
    for (size_t i = 0; i < values.size(); ++i) {
      map_tensors(values[i], [&](const at::Tensor& tensor) {
        if (tensor.is_xla()) all.push_back(tensor);
        if (is_written(op.schema().arguments()[i])) written.push_back(tensor);
        return tensor;
      });
    }
    for (const at::Tensor& tensor : all) {
      const auto meets = [&](const at::Tensor& target) {
        return target.is_alias_of(tensor) && (has_partial_overlap(target, tensor) ||
                                              target.storage_offset() == tensor.storage_offset());
      };
      if (std::ranges::none_of(written, meets)) continue;
      shared_.insert(tensor.unsafeGetTensorImpl());
      offsets_.insert(tensor.storage_offset());
      room_ = std::max(room_, room_for(miniature.shrunk(tensor::geometry_of(tensor))));
    }
    room_ += std::ssize(offsets_) * size_of(DType::kC128);
  }

  at::Tensor operator()(const at::Tensor& tensor, const c10::Argument& /*argument*/) {
    const Geometry view = miniature_.shrunk(tensor::geometry_of(tensor));
    at::Tensor& made = made_[tensor.unsafeGetTensorImpl()];
    if (made.defined()) return made;
    if (!shared_.contains(tensor.unsafeGetTensorImpl())) return made = stand_in_for(view, ones_);
    at::Tensor& bytes = buffers_[tensor.storage().unsafeGetStorageImpl()];
    if (!bytes.defined()) bytes = untouched_bytes(room_);
    const int64_t offset = std::distance(offsets_.begin(), offsets_.find(tensor.storage_offset()));
    return made = stand_in_over(bytes, offset, view, ones_);
  }

 private:
  const Miniature& miniature_;
  bool ones_;
  std::set<const c10::TensorImpl*> shared_;
  std::set<int64_t> offsets_;
  int64_t room_ = 0;
  std::map<const c10::StorageImpl*, at::Tensor> buffers_;
  std::map<const c10::TensorImpl*, at::Tensor> made_;
};

}  // namespace

CallShapes probe(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                 const ops::Traits* traits) {
  const bool ones = traits != nullptr && traits->probes_ones;
  const cpu::OneThread alone;  // Autograd's thread must not get an OpenMP team for this.
  std::optional<CallShapes> shapes;
  if (keeps_sizes(op, traits)) {
    shapes = probe_miniature(op, Miniature(op, values), ones);
  } else if (is_convolution(op)) {
    shapes = convolution_shapes(op, values);
  } else if (is_large(op, values)) {
    // A kernel that we do not know may trust sizes that a miniature does not keep in step.
    const std::optional<CallShapes> small =
        traits != nullptr ? probe_miniature(op, Miniature(op, values), ones) : std::nullopt;
    if (small && traits->concatenates) shapes = with_joined_size(*small, values);
    if (!shapes) shapes = probe_meta(op, values);
    if (shapes && small) take_layouts(*shapes, *small);
    if (shapes && traits != nullptr && traits->keeps_memory_format) {
      take_memory_format(*shapes,
                         values[op.schema().argumentIndexWithName("self").value_or(0)].toTensor());
    }
  }
  return shapes ? *std::move(shapes) : probe_at_full_size(op, values, ones);
}

void probe_overlap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values,
                   const ops::Traits* traits, bool resizes) {
  const bool ones = traits != nullptr && traits->probes_ones;
  if (!resizes && keeps_sizes(op, traits)) {
    const Miniature miniature(op, values);
    OverlappingStandIns stand_ins(op, values, miniature, ones);
    try {
      const CpuRun run(op, miniature.values(), stand_ins, at::detail::createCPUGenerator());
      return;
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it is raised at full size.
    }
  }
  AliasedStandIns zeros([](const at::Tensor& bytes) { return untouched_bytes(bytes.numel()); });
  const auto stand_in = [&](const at::Tensor& tensor, const c10::Argument& argument) {
    const at::Tensor view = zeros(tensor, argument);
    return ones ? view.fill_(1) : view;
  };
  const CpuRun run(op, values, stand_in, at::detail::createCPUGenerator());
}

}  // namespace torch_pjrt::dispatch
