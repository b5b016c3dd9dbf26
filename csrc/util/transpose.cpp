#include "util/transpose.h"

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ckptstore {
namespace {

constexpr uint64_t kVectorSize = 16;
constexpr uint64_t kCacheLine = 64;
constexpr uint64_t kTileSize = uint64_t{16} << 10U;

template <class Byte>
Byte* row_of(Byte* first, int64_t stride, uint64_t row) {
  return first + static_cast<int64_t>(row) * stride;
}

Transposition part_of(const Transposition& matrix, uint64_t item_size, uint64_t row,
                      uint64_t column, uint64_t rows, uint64_t columns) {
  return {row_of(matrix.from, matrix.from_stride, row) + column * item_size,
          matrix.from_stride,
          row_of(matrix.to, matrix.to_stride, column) + row * item_size,
          matrix.to_stride,
          std::min(rows, matrix.rows - row),
          std::min(columns, matrix.columns - column)};
}

template <uint64_t kItem>
void transpose_items(const Transposition matrix) {
  for (uint64_t column = 0; column < matrix.columns; ++column) {
    for (uint64_t row = 0; row < matrix.rows; ++row) {
      std::memcpy(row_of(matrix.to, matrix.to_stride, column) + row * kItem,
                  row_of(matrix.from, matrix.from_stride, row) + column * kItem, kItem);
    }
  }
}

#ifdef __SSE2__

struct Vector {
  __m128i bits;
};

template <uint64_t kItem>
std::array<Vector, 2> interleave(__m128i a, __m128i b) {
  if (kItem == 1) return {{{_mm_unpacklo_epi8(a, b)}, {_mm_unpackhi_epi8(a, b)}}};
  if (kItem == 2) return {{{_mm_unpacklo_epi16(a, b)}, {_mm_unpackhi_epi16(a, b)}}};
  if (kItem == 4) return {{{_mm_unpacklo_epi32(a, b)}, {_mm_unpackhi_epi32(a, b)}}};
  return {{{_mm_unpacklo_epi64(a, b)}, {_mm_unpackhi_epi64(a, b)}}};
}

// Each round of interleaving the two halves moves one bit of an item's row into its column.
template <uint64_t kItem>
void transpose_square(const Transposition square) {
  constexpr uint64_t kSide = kVectorSize / kItem;
  std::array<Vector, kSide> rows;
  for (uint64_t i = 0; i < kSide; ++i) {
    std::memcpy(&rows[i], row_of(square.from, square.from_stride, i), kVectorSize);
  }
  for (uint64_t round = 1; round < kSide; round *= 2) {
    const std::array<Vector, kSide> before = rows;
    for (uint64_t i = 0; i < kSide / 2; ++i) {
      const auto pair = interleave<kItem>(before[i].bits, before[i + kSide / 2].bits);
      rows[2 * i] = pair[0];
      rows[2 * i + 1] = pair[1];
    }
  }
  for (uint64_t i = 0; i < kSide; ++i) {
    std::memcpy(row_of(square.to, square.to_stride, i), &rows[i], kVectorSize);
  }
}

#else

template <uint64_t kItem>
void transpose_square(const Transposition square) {
  transpose_items<kItem>(square);
}

#endif

template <uint64_t kItem>
void transpose_tile(const Transposition tile) {
  constexpr uint64_t kSide = kVectorSize / kItem;
  const uint64_t rows = tile.rows - tile.rows % kSide;
  const uint64_t columns = tile.columns - tile.columns % kSide;
  for (uint64_t column = 0; column < columns; column += kSide) {
    for (uint64_t row = 0; row < rows; row += kSide) {
      transpose_square<kItem>(part_of(tile, kItem, row, column, kSide, kSide));
    }
  }
  if (rows < tile.rows) transpose_items<kItem>(part_of(tile, kItem, rows, 0, kSide, columns));
  if (columns < tile.columns) {
    transpose_items<kItem>(part_of(tile, kItem, 0, columns, tile.rows, kSide));
  }
}

// The processor's own prefetcher does not follow so many short rows.
void prefetch(const Transposition& tile, uint64_t item_size) {
  for (uint64_t row = 0; row < tile.rows; ++row) {
    for (uint64_t at = 0; at < tile.columns * item_size; at += kCacheLine) {
      __builtin_prefetch(row_of(tile.from, tile.from_stride, row) + at, 0, 2);
    }
  }
}

// Each tile is first packed, since rows a power of two apart compete for one set of the cache.
template <uint64_t kItem>
void transpose_by_tiles(const Transposition& matrix) {
  constexpr uint64_t kRows = 4 * kCacheLine / kItem;
  constexpr uint64_t kRowSize = kTileSize / kRows;
  constexpr uint64_t kColumns = kRowSize / kItem;
  alignas(kCacheLine) std::array<std::byte, kTileSize> packed;
  for (uint64_t row = 0; row < matrix.rows; row += kRows) {
    for (uint64_t column = 0; column < matrix.columns; column += kColumns) {
      Transposition tile = part_of(matrix, kItem, row, column, kRows, kColumns);
      if (column + kColumns < matrix.columns) {
        prefetch(part_of(matrix, kItem, row, column + kColumns, kRows, kColumns), kItem);
      } else if (row + kRows < matrix.rows) {
        prefetch(part_of(matrix, kItem, row + kRows, 0, kRows, kColumns), kItem);
      }
      for (uint64_t i = 0; i < tile.rows; ++i) {
        std::memcpy(&packed[i * kRowSize], row_of(tile.from, tile.from_stride, i),
                    tile.columns * kItem);
      }
      tile.from = packed.data();
      tile.from_stride = kRowSize;
      transpose_tile<kItem>(tile);
    }
  }
}

}  // namespace

bool can_transpose(uint64_t item_size) {
  return item_size == 1 || item_size == 2 || item_size == 4 || item_size == 8;
}

void transpose(const Transposition& matrix, uint64_t item_size) {
  if (item_size == 1) transpose_by_tiles<1>(matrix);
  if (item_size == 2) transpose_by_tiles<2>(matrix);
  if (item_size == 4) transpose_by_tiles<4>(matrix);
  if (item_size == 8) transpose_by_tiles<8>(matrix);
}

}  // namespace ckptstore
