#pragma once

#include <optional>
#include <vector>

#include "util/layout.h"

namespace ckptstore {

// A rectangular part of a tensor, in elements.
struct Box {
  Shape start;
  Shape extent;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
};

uint64_t element_count(const Shape& shape);

// Whether the size stays within kMaxTensorSize, leaving aside axes of length zero.
bool has_allowed_size(const Shape& shape, uint64_t item_size);

bool fits_within(const Box& box, const Shape& shape);

// Nothing if the boxes share no element.
std::optional<Box> intersect(const Box& a, const Box& b);

// How many elements of `inner` come before element number `position` of `outer`, in C order.
// `inner` is not empty and lies within `outer`.
uint64_t elements_before(const Box& inner, const Box& outer, uint64_t position);

// Whether the boxes cover each element of the shape exactly once. They must fit within it.
bool tile_exactly(const std::vector<const Box*>& boxes, const Shape& shape);

// Cuts a shape into consecutive C-order boxes of at most `max_elements` (at least 1) each.
std::vector<Box> split(const Shape& shape, uint64_t max_elements);

}  // namespace ckptstore
