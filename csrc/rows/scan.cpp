#include "rows/scan.h"

#include "base/error.h"

namespace varlen {
namespace {

// The length of the character here, or 0 for a stray byte, an overlong form or a surrogate.
int character_length(const unsigned char* at, int64_t room) {
  const unsigned lead = at[0];
  const int length = lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
  if (length == 0 || length > room) return 0;
  const unsigned least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const unsigned most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (at[1] < least || at[1] > most) return 0;
  for (int i = 2; i < length; ++i) {
    if ((at[i] & 0xC0) != 0x80) return 0;
  }
  return length;
}

}  // namespace

Scanner::Scanner()
    : find_unusual_(with_cpu_level([](auto level) -> Find { return find_unusual<level()>; })) {}

const char* Scanner::pass_non_ascii(const char* at, const char* end) {
  while (at != end && (*at & 0x80) != 0) {
    const int length = character_length(reinterpret_cast<const unsigned char*>(at), end - at);
    if (length == 0 && invalid_ == nullptr) invalid_ = at;
    at += length == 0 ? 1 : length;
  }
  return at;
}

std::string Scanner::describe_invalid() const {
  return message("the byte 0x", std::hex, unsigned{static_cast<unsigned char>(*invalid_)},
                 " is not valid UTF-8 (if the file has another encoding, name it, as in "
                 "--encoding cp1252)");
}

}  // namespace varlen
