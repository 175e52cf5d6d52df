// The messages have too few fields to depend on protobuf and XLA's schemas for.
#include "pjrt/options.h"

#include <bit>

namespace torch_pjrt::pjrt {
namespace {

std::string varint(uint64_t value) {
  std::string out;
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  return out + static_cast<char>(value);
}

std::string integer_field(uint64_t number, int64_t value) {
  return varint(number << 3) + varint(value);
}

std::string double_field(uint64_t number, double value) {
  std::string out = varint(number << 3 | 1);
  for (int shift = 0; shift < 64; shift += 8) {
    out += static_cast<char>(std::bit_cast<uint64_t>(value) >> shift);
  }
  return out;
}

std::string bytes_field(uint64_t number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string encode_override(const Option& option) {
  if (const auto* text = std::get_if<std::string>(&option)) return bytes_field(1, *text);
  if (const auto* flag = std::get_if<bool>(&option)) return integer_field(2, *flag ? 1 : 0);
  if (const auto* integer = std::get_if<int64_t>(&option)) return integer_field(3, *integer);
  return double_field(4, std::get<double>(option));
}

// A list of ids for each partition, with one for each replica.
std::string encode_assignment(const Dims& device_ids, int64_t replicas) {
  std::string out =
      integer_field(1, replicas) + integer_field(2, std::ssize(device_ids) / replicas);
  for (auto next = device_ids.begin(); next != device_ids.end();) {
    std::string packed_ids;
    for (int64_t i = 0; i < replicas; ++i) packed_ids += varint(*next++);
    out += bytes_field(3, bytes_field(1, packed_ids));
  }
  return out;
}

std::string encode_partitioning(const Partitioning& partitioning) {
  const std::vector<bool>& inferred = partitioning.inferred_parameters;
  std::string uses_partitioner = integer_field(6, 1);
  if (inferred.empty()) return uses_partitioner;
  return uses_partitioner + bytes_field(12, "\1") +
         bytes_field(18, {inferred.begin(), inferred.end()});
}

}  // namespace

std::string encode_compile_options(const Options& overrides, const Dims& device_ids,
                                   const std::optional<Partitioning>& partitioning) {
  const int64_t replicas = partitioning ? 1 : std::ssize(device_ids);
  const std::string unset_device_ordinal = integer_field(1, -1);
  const std::string counts =
      integer_field(4, replicas) + integer_field(5, std::ssize(device_ids) / replicas);
  std::string out = bytes_field(3, unset_device_ordinal + counts +
                                       (partitioning ? encode_partitioning(*partitioning) : "") +
                                       bytes_field(9, encode_assignment(device_ids, replicas)));
  for (const auto& [name, option] : overrides) {
    out += bytes_field(7, bytes_field(1, name) + bytes_field(2, encode_override(option)));
  }
  return out;
}

}  // namespace torch_pjrt::pjrt
