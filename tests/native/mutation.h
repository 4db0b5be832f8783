// Seeded damage to a file's bytes, for the fuzz tests.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <random>
#include <string>

namespace varlen {

class Mutator {
 public:
  explicit Mutator(uint64_t seed) : random_(seed) {}

  size_t below(size_t bound) { return bound == 0 ? 0 : random_() % bound; }

  // Mostly keeps the size, since a wrong size is refused before anything else is read.
  std::string damage_binary(std::string bytes) {
    constexpr std::array<uint64_t, 10> kEdges = {
        0, 1, 2, 7, 0xFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, ~uint64_t{0} >> 1, ~uint64_t{0}};
    for (size_t count = 1 + below(3); count > 0 && !bytes.empty(); --count) {
      const size_t at = below(bytes.size());
      const size_t way = below(16);
      if (way == 0) {
        bytes.resize(below(2 * bytes.size()));
      } else if (way < 6) {
        bytes[at] = static_cast<char>(bytes[at] ^ (1 << below(8)));
      } else {
        const size_t width = std::min(size_t{1} << below(4), bytes.size() - at);
        std::memcpy(&bytes[at], &kEdges[below(kEdges.size())], width);
      }
    }
    return bytes;
  }

  std::string damage_text(std::string text) {
    constexpr std::array kPieces = {"\"", "\\",       "\\u",  "\\ud83d",  "{",    "}",   "[",
                                    "]",  ",",        ":",    "\n",       "\r",   "-",   "e",
                                    " ",  "\xC3\xA9", "\xF0", "\xE2\x80", "\xFF", "\x01"};
    for (size_t count = below(4); count > 0; --count) {
      const size_t at = below(text.size());
      const size_t way = below(8);
      if (way == 0) {
        text.resize(at);
      } else {
        text.replace(at, below(3), way == 1 ? "" : kPieces[below(kPieces.size())]);
      }
    }
    return text;
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace varlen
