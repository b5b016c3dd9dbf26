#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace ckptstore {

// An XXH3-128 hash in its canonical (big-endian) byte order.
using Digest = std::array<unsigned char, 16>;

Digest hash_bytes(const void* data, size_t size);
inline Digest hash_bytes(std::string_view bytes) { return hash_bytes(bytes.data(), bytes.size()); }

std::string to_hex(const Digest& digest);

}  // namespace ckptstore
