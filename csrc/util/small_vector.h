#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <type_traits>
#include <utility>

namespace ckptstore {

// A fixed number of plain values, which needs the heap only if there are over `kInline` of them.
// Allocating each shape would be a large part of the time that a small tensor takes.
template <class T, size_t kInline>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(size_t size, const T& value = T()) : size_(size) {
    if (size > kInline) heap_ = std::make_unique<Heap>(size);
    std::fill_n(data(), size, value);
  }
  template <class Item>
  SmallVector(const Item* first, const Item* last) : SmallVector(last - first) {
    std::copy(first, last, data());
  }
  SmallVector(std::initializer_list<T> values) : SmallVector(values.begin(), values.end()) {}
  SmallVector(const SmallVector& other) : size_(other.size_), inline_(other.inline_) {
    if (other.heap_) *this = SmallVector(other.begin(), other.end());
  }
  SmallVector(SmallVector&& other) noexcept { swap(other); }
  SmallVector& operator=(SmallVector other) noexcept {
    swap(other);
    return *this;
  }
  ~SmallVector() = default;

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return heap_ ? heap_.get() : inline_.data(); }
  const T* data() const { return heap_ ? heap_.get() : inline_.data(); }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  T& operator[](size_t i) { return data()[i]; }
  const T& operator[](size_t i) const { return data()[i]; }

  bool operator==(const SmallVector& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator!=(const SmallVector& other) const { return !(*this == other); }
  bool operator<(const SmallVector& other) const {
    return std::lexicographical_compare(begin(), end(), other.begin(), other.end());
  }

 private:
  using Heap = T[];  // NOLINT(modernize-avoid-c-arrays)

  void swap(SmallVector& other) noexcept {
    std::swap(size_, other.size_);
    std::swap(inline_, other.inline_);
    std::swap(heap_, other.heap_);
  }

  size_t size_ = 0;
  std::array<T, kInline> inline_{};
  std::unique_ptr<Heap> heap_;
};

}  // namespace ckptstore
