#pragma once

#include <cstdlib>
#include <iostream>
#include <source_location>

inline void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::cerr << where.file_name() << ':' << where.line() << ": this does not hold\n";
  std::_Exit(1);
}
