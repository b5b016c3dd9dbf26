#include "format/codec.h"

#include <random>
#include <string>

#include "check.h"
#include "format/limits.h"

namespace ckptstore {
namespace {

// Noise, but for the last byte of each item.
std::vector<std::byte> like_weights(uint64_t size, uint64_t item_size) {
  std::mt19937 random(0);
  std::vector<std::byte> bytes(size);
  for (uint64_t i = 0; i < size; ++i) {
    bytes[i] = std::byte(random() % ((i + 1) % item_size == 0 ? 4 : 256));
  }
  return bytes;
}

}  // namespace

TEST(a_chunk_of_any_item_size_shrinks_and_comes_back) {
  ChunkEncoder encoder;
  ChunkDecoder decoder;
  for (const uint64_t item_size : {1, 2, 4, 8}) {
    for (const uint64_t size : {kChunkSize, uint64_t{8008}}) {
      const auto chunk = like_weights(size, item_size);
      const std::string frames(encoder.encode(chunk.data(), size, item_size).value_or(""));
      CHECK(!frames.empty() && frames.size() < size - size / item_size / 2);
      std::vector<std::byte> found(size);
      decoder.decode(frames, found.data(), size, item_size);
      CHECK(found == chunk);
    }
  }
}

TEST(zeros_are_padded_to_the_limit_of_expansion) {
  const std::vector<std::byte> zeros(kChunkSize);
  const std::string frames(ChunkEncoder().encode(zeros.data(), kChunkSize, 4).value_or(""));
  CHECK(frames.size() * kMaxExpansion >= kChunkSize && frames.size() * 200 < kChunkSize);
  std::vector<std::byte> found(kChunkSize, std::byte{1});
  ChunkDecoder().decode(frames, found.data(), kChunkSize, 4);
  CHECK(found == zeros);
}

TEST(frames_that_hold_too_much_or_too_little_are_refused) {
  constexpr uint64_t kSize = 2048;
  const auto chunk = like_weights(kSize, 2);
  const std::string frames(ChunkEncoder().encode(chunk.data(), kSize, 2).value_or(""));
  ChunkDecoder decoder;
  const auto is_refused = [&](const std::string& stored, uint64_t size) {
    std::vector<std::byte> found(size);
    return error_of([&] { decoder.decode(stored, found.data(), size, 2); }) == ErrorKind::kCorrupt;
  };
  CHECK(is_refused(frames, kSize - 2) && is_refused(frames, kSize + 2));
  CHECK(is_refused(frames + frames, kSize) && is_refused(frames + "x", kSize));
  for (size_t size = 0; size < frames.size(); ++size) {
    CHECK(is_refused(frames.substr(0, size), kSize));
  }
  CHECK(!is_refused(frames, kSize));
}

}  // namespace ckptstore
