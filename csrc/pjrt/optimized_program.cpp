// The numbers are those of fields in XLA's hlo.proto and xla_data.proto.
#include "pjrt/optimized_program.h"

#include <map>

#include "pjrt/error.h"

namespace torch_pjrt::pjrt {
namespace {

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; !bytes.empty() && shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  throw Error("the PJRT plugin's optimized program is not a protobuf message");
}

class Message {
 public:
  explicit Message(std::string_view bytes) {
    enum : uint8_t { kVarint = 0, kFixed64 = 1, kSized = 2 };
    while (!bytes.empty()) {
      const uint64_t tag = take_varint(bytes);
      size_t size = tag % 8 == kFixed64 ? 8 : 4;
      if (tag % 8 == kSized) size = take_varint(bytes);
      if (std::string_view rest = bytes; tag % 8 == kVarint) {
        take_varint(rest);
        size = bytes.size() - rest.size();
      }
      fields_[tag / 8].push_back(bytes.substr(0, size));
      bytes = bytes.substr(size);
    }
  }

  std::vector<std::string_view> all(uint64_t number) const {
    return fields_.contains(number) ? fields_.at(number) : std::vector<std::string_view>();
  }
  std::string_view text(uint64_t number) const {
    return fields_.contains(number) ? fields_.at(number)[0] : "";
  }
  Message message(uint64_t number) const { return Message(text(number)); }

  Dims integers(uint64_t number) const {
    Dims values;
    for (std::string_view packed : all(number)) {
      while (!packed.empty()) values.push_back(static_cast<int64_t>(take_varint(packed)));
    }
    return values;
  }

 private:
  std::map<uint64_t, std::vector<std::string_view>> fields_;
};

// Counting up, reshaped and transposed.
Dims devices_in_iota(const Dims& sizes, const Dims& permutation) {
  Dims devices = {0};
  for (int64_t axis : permutation) {
    const int64_t stride = product(pick(sizes, range(axis + 1, std::ssize(sizes))));
    Dims longer;
    for (int64_t device : devices) {
      for (int64_t i = 0; i < sizes[axis]; ++i) longer.push_back(device + i * stride);
    }
    devices = longer;
  }
  return devices;
}

Sharding sharding_in(const Message& proto, int64_t rank) {
  constexpr int64_t kTiled = 3;
  if (proto.integers(1) != Dims{kTiled}) return {};
  const Dims listed = proto.integers(4);
  return Sharding::from_grid(
      proto.integers(3),
      listed.empty() ? devices_in_iota(proto.integers(9), proto.integers(10)) : listed, rank);
}

}  // namespace

std::vector<Sharding> result_shardings(std::string_view program, const Dims& ranks) {
  const Message results = Message(program).message(1).message(12);
  const std::vector<std::string_view> items = results.all(5);
  std::vector<Sharding> shardings;
  for (int64_t rank : ranks)
    shardings.push_back(
        sharding_in(items.empty() ? results : Message(items.at(shardings.size())), rank));
  return shardings;
}

std::vector<AllGather> all_gathers(std::string_view program) {
  std::vector<AllGather> gathers;
  for (const std::string_view computation : Message(program).message(1).all(3)) {
    for (const std::string_view bytes : Message(computation).all(2)) {
      const Message instruction(bytes);
      const std::string_view opcode = instruction.text(2);
      if (opcode != "all-gather" && opcode != "all-gather-done") continue;
      // Several may have been combined into one that gives a tuple.
      std::vector<std::string_view> shapes = instruction.message(3).all(4);
      if (shapes.empty()) shapes = {instruction.text(3)};
      for (const std::string_view shape : shapes)
        gathers.push_back(
            {Message(shape).integers(3), std::string(instruction.message(7).text(2))});
    }
  }
  return gathers;
}

}  // namespace torch_pjrt::pjrt
