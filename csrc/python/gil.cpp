#include "python/gil.h"

#include <unistd.h>

namespace ckptstore::python {
namespace {

struct SleepsIfUnwound {
  bool returned = false;
  ~SleepsIfUnwound() {
    while (!returned) pause();  // NOLINT(bugprone-infinite-loop): that is the purpose
  }
};

// Not inlined, so that the guard runs before the unwinding reaches a noexcept caller.
template <class Take>
[[gnu::noinline]] void take_or_sleep(const Take& take) {
  SleepsIfUnwound guard;
  take();
  guard.returned = true;
}

}  // namespace

WithoutGil::~WithoutGil() {
  take_or_sleep([&] { PyEval_RestoreThread(state_); });
}

WithGil::WithGil() {
  take_or_sleep([&] { state_ = PyGILState_Ensure(); });
}

}  // namespace ckptstore::python
