#include "util/layout.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "util/sizes.h"

namespace ckptstore {
namespace {

// Rows that a transposing copy handles together, so that it uses each cache line whole.
constexpr uint64_t kTileRows = 16;

int64_t advance(int64_t origin, uint64_t steps, int64_t stride) {
  return origin + static_cast<int64_t>(steps) * stride;
}

// Passes common sizes as constants, so that copying one element is one instruction.
template <class Body>
void with_known_size(uint64_t size, const Body& body) {
  switch (size) {
    case 1:
      return body(std::integral_constant<uint64_t, 1>{});
    case 2:
      return body(std::integral_constant<uint64_t, 2>{});
    case 4:
      return body(std::integral_constant<uint64_t, 4>{});
    case 8:
      return body(std::integral_constant<uint64_t, 8>{});
    default:
      return body(size);
  }
}

}  // namespace

Strides packed_strides(const Shape& shape, uint64_t item_size) {
  Strides strides(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<int64_t>(item_size);
    item_size *= shape[axis];
  }
  return strides;
}

Layout::Layout(const Shape& shape, const Strides& strides, uint64_t item_size) {
  if (item_size == 0 || std::count(shape.begin(), shape.end(), 0) != 0) return;
  uint64_t packed_stride = item_size;
  for (size_t axis = shape.size(); axis-- > 0;) {
    const bool extends_run = axes_.empty() && strides[axis] == static_cast<int64_t>(packed_stride);
    if (shape[axis] > 1 && !extends_run) {
      if (!axes_.empty() && strides[axis] == advance(0, axes_.back().count, axes_.back().stride)) {
        axes_.back().count *= shape[axis];
      } else {
        axes_.push_back({shape[axis], strides[axis], packed_stride});
      }
    }
    packed_stride *= shape[axis];
  }
  std::reverse(axes_.begin(), axes_.end());
}

// Calls copy(strided offset, packed offset, size) for each run in the range.
template <class Copy>
void Layout::walk(size_t axis, int64_t origin, uint64_t first, uint64_t size, uint64_t packed,
                  const Copy& copy) const {
  if (axis == axes_.size()) return copy(advance(origin, first, 1), packed, size);
  const Axis outer = axes_[axis];
  const Axis inner = axes_.back();
  while (size > 0) {
    const int64_t start = advance(origin, first / outer.packed_stride, outer.stride);
    const uint64_t within = first % outer.packed_stride;
    const uint64_t whole = within == 0 ? size / outer.packed_stride : 0;
    uint64_t done = 0;
    if (whole > 0 && axis + 1 == axes_.size()) {
      with_known_size(inner.packed_stride, [=](auto run) {
        for (uint64_t i = 0; i < whole; ++i) {
          copy(advance(start, i, inner.stride), packed + i * run, run);
        }
      });
      done = whole * outer.packed_stride;
    } else if (whole > 1 && axis + 2 == axes_.size() && outer.stride < inner.stride) {
      const uint64_t rows = std::min(whole, kTileRows);
      with_known_size(inner.packed_stride, [=](auto run) {
        for (uint64_t left = 0; left < inner.count; left += kTileRows) {
          const uint64_t right = std::min(left + kTileRows, inner.count);
          for (uint64_t row = 0; row < rows; ++row) {
            for (uint64_t column = left; column < right; ++column) {
              copy(advance(advance(start, row, outer.stride), column, inner.stride),
                   packed + row * outer.packed_stride + column * run, run);
            }
          }
        }
      });
      done = rows * outer.packed_stride;
    } else {
      done = std::min(size, outer.packed_stride - within);
      walk(axis + 1, start, within, done, packed, copy);
    }
    first += done;
    packed += done;
    size -= done;
  }
}

void Layout::gather(const std::byte* memory, int64_t origin, uint64_t first, uint64_t size,
                    std::byte* packed) const {
  walk(0, origin, first, size, 0, [=](int64_t strided_at, uint64_t packed_at, auto run) {
    std::memcpy(packed + packed_at, memory + strided_at, run);
  });
}

void Layout::scatter(std::byte* memory, uint64_t first, uint64_t size,
                     const std::byte* packed) const {
  walk(0, 0, first, size, 0, [=](int64_t strided_at, uint64_t packed_at, auto run) {
    std::memcpy(memory + strided_at, packed + packed_at, run);
  });
}

void copy_streaming(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  if (size >= kBlockSize) {
    done = round_up(address_of(to), kLine) - address_of(to);
    std::memcpy(to, from, done);
    for (; done + kLine <= size; done += kLine) {
      for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
      }
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace ckptstore
