// SHA-256 (FIPS 180-4). It is written out so that the library depends on no other.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string>

namespace mattekd {

// Returns the digest in hexadecimal.
inline std::string sha256(std::string message) {
  // The standard's constants are the fractions of the first primes' square and cube roots.
  uint32_t hash[8], constants[64];
  const auto fraction = [](double root) { return uint32_t(uint64_t(std::ldexp(root, 32))); };
  for (int found = 0, number = 2; found < 64; number++) {
    int divisor = 2;
    while (number % divisor) divisor++;
    if (divisor < number) continue;
    if (found < 8) hash[found] = fraction(std::sqrt(number));
    constants[found++] = fraction(std::cbrt(number));
  }

  const uint64_t bits = message.size() * uint64_t{8};
  message += '\x80';
  message.append((120 - message.size() % 64) % 64, '\0');
  for (int shift = 56; shift >= 0; shift -= 8) message += char(bits >> shift);

  const auto turn = [](uint32_t x, int by) { return x >> by | x << (32 - by); };
  for (size_t start = 0; start < message.size(); start += 64) {
    const char* block = &message[start];
    uint32_t words[64] = {};
    for (int n = 0; n < 64; n++) words[n / 4] = words[n / 4] << 8 | uint8_t(block[n]);
    for (int n = 16; n < 64; n++) {
      const uint32_t early = words[n - 15], late = words[n - 2];
      words[n] = words[n - 16] + (turn(early, 7) ^ turn(early, 18) ^ early >> 3) + words[n - 7] +
                 (turn(late, 17) ^ turn(late, 19) ^ late >> 10);
    }
    auto [a, b, c, d, e, f, g, h] = hash;
    for (int n = 0; n < 64; n++) {
      const uint32_t first = h + (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25)) + ((e & f) ^ (~e & g)) +
                             constants[n] + words[n];
      const uint32_t second = (turn(a, 2) ^ turn(a, 13) ^ turn(a, 22)) + ((a & b) ^ (c & (a ^ b)));
      h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    uint32_t* total = hash;
    for (uint32_t word : {a, b, c, d, e, f, g, h}) *total++ += word;
  }
  char text[65];
  for (int n = 0; n < 8; n++) snprintf(text + 8 * n, 9, "%08x", unsigned(hash[n]));
  return text;
}

}  // namespace mattekd
