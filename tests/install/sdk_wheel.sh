#!/usr/bin/env bash
# Builds a wheel as the Poplar SDK's platform would, with Python 3.8 and gcc 9, into the given
# directory. Reruns compile only what has changed.
source "$(dirname "$0")/common.sh"

# The scripts for TensorFlow and PyTorch share this build, and may run at the same time.
mkdir -p "$root/build"
exec 9> "$root/build/sdk-wheel.lock"
flock 9

# An isolated build would put these in a new place each time, and so recompile everything.
furnish() {
  rm -rf "$root/build/sdk-cmake"
  pip_install "scikit-build-core>=0.11" "pybind11>=2.13" "pip>=23" "setuptools>=74.1" cmake ninja
}
use_environment sdk-toolchain python=3.8 gxx_linux-64=9.5

export PATH=$environment/bin:$PATH
export CC=$environment/bin/x86_64-conda-linux-gnu-gcc
export CXX=$environment/bin/x86_64-conda-linux-gnu-g++
# Python.h includes crypt.h, which conda-forge keeps outside the compiler's sysroot.
export CPLUS_INCLUDE_PATH=$environment/include
"$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$1" \
  -C build-dir="$root/build/sdk-cmake" "$root"
