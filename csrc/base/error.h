// Errors are standard exceptions. In Python, std::invalid_argument is a ValueError,
// std::out_of_range an IndexError, std::system_error an OSError, and the rest RuntimeErrors.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace varlen {

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(message(parts...));
}

// The parts are only joined on failure, so this is cheap enough for loops.
template <class Error = std::invalid_argument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail<Error>(parts...);
  }
}

}  // namespace varlen
