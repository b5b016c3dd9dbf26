#!/usr/bin/env bash
# Runs the core's tests and the Keras adapter's on the Poplar SDK's TensorFlow stack, against a
# wheel built with gcc 9. Arguments replace the default choice of tests, and go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

root=$PWD
environment=$root/build/sdk-tensorflow
python=$environment/bin/python
pins=(tensorflow-cpu==2.6.3 keras==2.6.0 numpy==1.19.5 "protobuf<3.21")

if ! command -v micromamba > /dev/null; then
  echo "$0 needs micromamba on PATH, to install Python 3.8 and gcc 9 from conda-forge" >&2
  exit 1
fi

if [[ $(cat "$environment/ready" 2> /dev/null) != "${pins[*]}" ]]; then
  rm -rf "$environment"
  micromamba create --quiet --yes --prefix "$environment" --override-channels -c conda-forge \
    python=3.8 pip
  "$python" -m pip install --quiet "${pins[@]}"
  "$python" -m pip list --format=freeze > "$environment/tensorflow-alone.txt"
  "$python" -m pip install --quiet -c "$environment/tensorflow-alone.txt" \
    pytest pytest-timeout hypothesis xxhash
  echo "${pins[*]}" > "$environment/ready"
fi

wheel=$(tests/install/sdk_wheel.sh)

# No constraints here: pip is as free to move TensorFlow's packages as it is for a user.
"$python" -m pip install --quiet --force-reinstall --no-deps "$wheel"
"$python" -m pip install --quiet "$wheel"
moved=$(comm -23 <(sort "$environment/tensorflow-alone.txt") \
  <("$python" -m pip list --format=freeze | sort))
if [[ -n $moved ]]; then
  rm "$environment/ready"
  echo "Installing ckptstore replaced these packages of TensorFlow's:" $moved >&2
  exit 1
fi
"$python" -m pip check

# Away from the checkout, `import ckptstore` finds the wheel, in child processes too.
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cd "$elsewhere"
unset PYTHONPATH
"$python" -c 'import ckptstore, sys; assert ckptstore.__file__.startswith(sys.prefix)'
if [[ $# -eq 0 ]]; then
  set -- "$root/tests/core" "$root/tests/adapters/keras"
fi
"$python" -m pytest -c "$root/pyproject.toml" -p no:cacheprovider "$@"
