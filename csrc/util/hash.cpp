#include "util/hash.h"

#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ckptstore {

void hash_with_avx2(const void* data, size_t size, unsigned char* digest);

Digest hash_bytes(const void* data, size_t size) {
  Digest digest;
#ifdef CKPTSTORE_AVX2
  if (__builtin_cpu_supports("avx2")) {
    hash_with_avx2(data, size, digest.data());
    return digest;
  }
#endif
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, XXH3_128bits(data, size));
  std::memcpy(digest.data(), canonical.digest, digest.size());
  return digest;
}

std::string to_hex(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : digest) {
    text += kDigits[byte / 16];
    text += kDigits[byte % 16];
  }
  return text;
}

}  // namespace ckptstore
