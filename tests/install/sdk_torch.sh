#!/usr/bin/env bash
# Runs the tests of the core, of PyTorch and of the PopXL and PopTorch adapters on the Poplar SDK's
# PyTorch stack, against a wheel built with gcc 9. Arguments replace that choice, and go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

root=$PWD
environment=$root/build/sdk-torch
python=$environment/bin/python
stack=(python=3.8 "pytorch=2.0.0=cpu_generic*" numpy pip)
tools=(pytest pytest-timeout hypothesis xxhash)

if ! command -v micromamba > /dev/null; then
  echo "$0 needs micromamba on PATH, to install Python 3.8 and PyTorch 2.0 from conda-forge" >&2
  exit 1
fi

if [[ $(cat "$environment/ready" 2> /dev/null) != "${stack[*]} ${tools[*]}" ]]; then
  rm -rf "$environment"
  micromamba create --quiet --yes --prefix "$environment" --override-channels -c conda-forge \
    "${stack[@]}"
  "$python" -m pip install --quiet "${tools[@]}"
  echo "${stack[*]} ${tools[*]}" > "$environment/ready"
fi

wheel=$(tests/install/sdk_wheel.sh)
"$python" -m pip install --quiet --force-reinstall --no-deps "$wheel"
"$python" -m pip install --quiet "$wheel"

if [[ $# -eq 0 ]]; then
  set -- "$root"/tests/{core,frameworks/test_torch*.py,adapters/{popxl_sessions,poptorch_models}}
fi

# Away from the checkout, `import ckptstore` finds the wheel, in child processes too.
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cd "$elsewhere"
unset PYTHONPATH
"$python" -c '
import sys, ckptstore, torch
assert ckptstore.__file__.startswith(sys.prefix), ckptstore.__file__
assert torch.__version__.startswith("2.0."), torch.__version__'
"$python" -m pytest -c "$root/pyproject.toml" -p no:cacheprovider "$@"
