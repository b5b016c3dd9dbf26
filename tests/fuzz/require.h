#pragma once

#include <cstdio>
#include <cstdlib>

#include "util/error.h"

namespace ckptstore {

inline void require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "It is not true that %s\n", property);
  std::abort();
}

// run.sh first tries the seeds alone. One that a change of the format has spoilt would leave most
// of the code unreached, with nothing to show for it.
inline void require_of_seed(bool holds, const char* property) {
  static const bool is_seed = std::getenv("INPUTS_ARE_SEEDS") != nullptr;
  require(holds || !is_seed, property);
}

// Whether the call passed. Any exception but an Error ends the process, which makes it a finding.
template <class Call>
bool is_accepted(const Call& call) {
  try {
    call();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace ckptstore
