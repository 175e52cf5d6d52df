#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace torch_pjrt {

template <typename... Parts>
std::string str_cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

template <typename Range, typename Format>
std::string join(const Range& items, std::string_view separator, Format format) {
  std::string out;
  bool first = true;
  for (const auto& item : items) {
    if (!first) out += separator;
    out += format(item);
    first = false;
  }
  return out;
}

template <typename Range>
std::string join(const Range& numbers) {
  return join(numbers, ", ", [](auto number) { return std::to_string(number); });
}

}  // namespace torch_pjrt
