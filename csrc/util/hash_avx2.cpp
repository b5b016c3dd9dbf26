// Compiled with -mavx2. It uses no C++ library code, because the linker could pick this file's
// AVX2 copy of an inline function for callers that never checked the processor.
#ifdef CKPTSTORE_AVX2

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ckptstore {

void hash_with_avx2(const void* data, size_t size, unsigned char* digest) {
  XXH128_canonicalFromHash(reinterpret_cast<XXH128_canonical_t*>(digest), XXH3_128bits(data, size));
}

}  // namespace ckptstore

#endif
