#!/usr/bin/env bash
# Builds a wheel as the Poplar SDK's platform would, with Python 3.8 and gcc 9, and prints its
# path. It is the only wheel in build/sdk-wheel. Reruns compile only what has changed.
set -euo pipefail
cd "$(dirname "$0")/../.."

toolchain=$PWD/build/sdk-toolchain
wheels=$PWD/build/sdk-wheel

if ! command -v micromamba > /dev/null; then
  echo "$0 needs micromamba on PATH, to install Python 3.8 and gcc 9 from conda-forge" >&2
  exit 1
fi

# The scripts for TensorFlow and PyTorch share this build, and may run at the same time.
mkdir -p "$wheels"
exec 9> build/sdk-wheel.lock
flock 9

if [[ ! -e $toolchain/ready ]]; then
  rm -rf "$toolchain" build/sdk-cmake
  micromamba create --quiet --yes --prefix "$toolchain" --override-channels -c conda-forge \
    python=3.8 pip gxx_linux-64=9.5 >&2
  # An isolated build would put these in a new place each time, and so recompile everything.
  "$toolchain/bin/python" -m pip install --quiet \
    "scikit-build-core>=0.11" "pybind11>=2.13" "pip>=23" "setuptools>=74.1" cmake ninja >&2
  touch "$toolchain/ready"
fi

export PATH=$toolchain/bin:$PATH
export CC=$toolchain/bin/x86_64-conda-linux-gnu-gcc CXX=$toolchain/bin/x86_64-conda-linux-gnu-g++
# Python.h includes crypt.h, which conda-forge keeps outside the compiler's sysroot.
export CPLUS_INCLUDE_PATH=$toolchain/include
fresh=$(mktemp -d "$PWD/build/sdk-wheel.XXXXXX")
trap 'rm -rf "$fresh"' EXIT
python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$fresh" \
  -C build-dir=build/sdk-cmake . >&2

# Renamed into place, so that a script that is installing the previous wheel can finish.
name=$(basename "$fresh"/*.whl)
mv "$fresh/$name" "$wheels/$name"
find "$wheels" -name '*.whl' ! -name "$name" -delete
echo "$wheels/$name"
