// Letting go of the GIL and taking it. Python ends a daemon thread that asks for the GIL during
// exit by unwinding its stack, which would abort the process here; such a thread sleeps for ever
// instead.
#pragma once

#include <pybind11/pybind11.h>

namespace ckptstore::python {

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_UNLOCKED;
};

template <class Call>
auto without_gil(const Call& call) {
  const WithoutGil released;
  return call();
}

}  // namespace ckptstore::python
