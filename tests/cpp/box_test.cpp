#include "format/box.h"

#include <algorithm>
#include <random>

#include "check.h"

namespace ckptstore {
namespace {

const Shape kShape{3, 4, 2};

Box random_box(std::mt19937& random) {
  Box box = Box::whole(kShape);
  for (size_t axis = 0; axis < kShape.size(); ++axis) {
    if (random() % 3 != 0) continue;
    box.start[axis] = random() % kShape[axis];
    box.extent[axis] = 1 + random() % (kShape[axis] - box.start[axis]);
  }
  return box;
}

bool holds(const Box& box, uint64_t position) {
  const Box element{{position / 8, position / 2 % 4, position % 2}, {1, 1, 1}};
  return intersect(box, element).has_value();
}

}  // namespace

TEST(tiling_agrees_with_counting) {
  std::mt19937 random(0);
  int tilings = 0;
  for (int trial = 0; trial < 30000; ++trial) {
    const std::vector<Box> boxes{random_box(random), random_box(random)};
    bool once_each = true;
    for (uint64_t at = 0; at < element_count(kShape); ++at) {
      once_each = once_each && holds(boxes[0], at) != holds(boxes[1], at);
    }
    tilings += once_each ? 1 : 0;
    CHECK(tile_exactly({&boxes[0], &boxes[1]}, kShape) == once_each);
  }
  CHECK(tilings > 10);
}

TEST(elements_before_agrees_with_counting) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const Box box = random_box(random);
    uint64_t counted = 0;
    for (uint64_t at = 0; at <= element_count(kShape); ++at) {
      CHECK(elements_before(box, Box::whole(kShape), at) == counted);
      counted += holds(box, at) ? 1 : 0;
    }
  }
}

TEST(a_split_is_consecutive_and_bounded) {
  for (uint64_t limit = 1; limit < 30; ++limit) {
    uint64_t next = 0;
    for (const Box& box : split(kShape, limit)) {
      const uint64_t count = element_count(box.extent);
      CHECK(count <= limit && holds(box, next) && holds(box, next + count - 1));
      next += count;
    }
    CHECK(next == element_count(kShape));
  }
}

}  // namespace ckptstore
