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

std::string encode_assignment(const Dims& device_ids) {
  std::string packed_ids;
  for (int64_t id : device_ids) packed_ids += varint(id);
  const std::string replicas_and_one_partition =
      integer_field(1, std::ssize(device_ids)) + integer_field(2, 1);
  return replicas_and_one_partition + bytes_field(3, bytes_field(1, packed_ids));
}

}  // namespace

std::string encode_compile_options(const Options& overrides, const Dims& device_ids) {
  const std::string unset_device_ordinal = integer_field(1, -1);
  const std::string replicas_and_one_partition =
      integer_field(4, std::ssize(device_ids)) + integer_field(5, 1);
  std::string out = bytes_field(3, unset_device_ordinal + replicas_and_one_partition +
                                       bytes_field(9, encode_assignment(device_ids)));
  for (const auto& [name, option] : overrides) {
    out += bytes_field(7, bytes_field(1, name) + bytes_field(2, encode_override(option)));
  }
  return out;
}

}  // namespace torch_pjrt::pjrt
