#include "ir/primitive.h"

#include <mutex>
#include <unordered_map>

#include "base/process.h"

namespace torch_pjrt::ir {
namespace {

// The live primitives, by content. No other lock is taken under this one.
struct InternTable {
  std::mutex mutex;
  std::unordered_map<CacheKey, std::weak_ptr<const Primitive>, CacheKeyHash> entries;
  int64_t last_id = 0;
};

const NoDestructor<InternTable> kInterned;

void append_content(CacheKey& key, const Primitive& primitive) {
  key.push_back(std::ssize(key));
  append_list(key, primitive.name);
  key.insert(key.end(), {static_cast<int64_t>(primitive.kind), std::ssize(primitive.operands)});
  for (const Geometry& operand : primitive.operands) operand.append_to(key);
  for (const Geometry& result : primitive.results) result.append_to(key);
}

void check_kind(const Primitive& primitive) {
  using enum Primitive::Kind;
  if ((primitive.kind == kCall) != (primitive.body != nullptr) ||
      (primitive.kind == kAsync) != (primitive.finish != nullptr) ||
      (primitive.kind == kStandalone) != (primitive.run_standalone != nullptr)) {
    throw std::logic_error("the primitive " + primitive.name + " does not match its kind");
  }
}

void forget(const CacheKey& key) {
  if (is_forked_child()) return;
  std::scoped_lock lock(kInterned->mutex);
  const auto found = kInterned->entries.find(key);
  if (found != kInterned->entries.end() && found->second.expired()) kInterned->entries.erase(found);
}

}  // namespace

void Primitive::abandon(const std::string& reason, std::span<const Scalar> scalars) const {
  if (effect) effect->abandon(reason, scalars);
}

PrimitivePtr intern(Primitive primitive, CacheKey attributes) {
  check_kind(primitive);
  CacheKey key = std::move(attributes);
  append_content(key, primitive);
  primitive.fingerprint = CacheKeyHash()(key);
  primitive.name_hash = std::hash<std::string>()(primitive.name);
  primitive.traffic = primitive.inner_bytes;
  for (const Geometry& operand : primitive.operands) primitive.traffic += operand.stored.bytes();
  for (const Geometry& result : primitive.results) primitive.traffic += result.stored.bytes();
  for (const std::vector<Geometry>* arrays : {&primitive.operands, &primitive.results}) {
    for (const Geometry& array : *arrays)
      primitive.needs_doubles |= real_of(array.dtype) == DType::kF64;
  }
  std::scoped_lock lock(kInterned->mutex);
  std::weak_ptr<const Primitive>& entry = kInterned->entries[key];
  if (PrimitivePtr known = entry.lock()) return known;
  primitive.id = ++kInterned->last_id;
  PrimitivePtr made(new Primitive(std::move(primitive)),
                    [key = std::move(key)](const Primitive* dead) {
                      forget(key);
                      delete dead;
                    });
  entry = made;
  return made;
}

}  // namespace torch_pjrt::ir
