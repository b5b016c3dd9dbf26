#pragma once

#include <algorithm>
#include <functional>
#include <vector>

namespace ckptstore {

// A stable sort for what is often in order already, as tensors and their chunks are.
template <class Item, class Less = std::less<>>
void put_in_order(std::vector<Item>& items, const Less& less = {}) {
  if (!std::is_sorted(items.begin(), items.end(), less)) {
    std::stable_sort(items.begin(), items.end(), less);
  }
}

}  // namespace ckptstore
