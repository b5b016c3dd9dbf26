#include <iostream>
#include <utility>
#include <vector>

#include "check.h"

namespace ckptstore {

static auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> registered;
  return registered;
}

bool register_test(const char* name, void (*body)()) {
  tests().emplace_back(name, body);
  return true;
}

}  // namespace ckptstore

int main() {
  size_t passed = 0;
  for (const auto& [name, body] : ckptstore::tests()) {
    try {
      body();
      ++passed;
    } catch (const ckptstore::CheckFailure& failure) {
      std::cout << "FAILED " << name << ": " << failure.where << "\n";
    } catch (const std::exception& error) {
      std::cout << "FAILED " << name << " threw: " << error.what() << "\n";
    }
  }
  const size_t failed = ckptstore::tests().size() - passed;
  std::cout << "core: " << passed << " passed, " << failed << " failed\n";
  return passed > 0 && failed == 0 ? 0 : 1;
}
