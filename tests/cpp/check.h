// All the test framework that the core needs, so that building its tests takes no other package.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

#include "util/error.h"

namespace ckptstore {

bool register_test(const char* name, void (*body)());

// Not a std::exception, so that no handler in the core can swallow it.
struct CheckFailure {
  std::string where;
};

inline std::optional<ErrorKind> error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.kind();
  }
  return std::nullopt;
}

}  // namespace ckptstore

#define TEST(name)                                                  \
  static void name();                                               \
  static const bool name##_registered = register_test(#name, name); \
  static void name()

#define CHECK(...)                                                              \
  do {                                                                          \
    if (!(__VA_ARGS__)) {                                                       \
      throw CheckFailure{std::string(__FILE__ ":") + std::to_string(__LINE__) + \
                         ": " #__VA_ARGS__};                                    \
    }                                                                           \
  } while (false)
