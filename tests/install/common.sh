# Sourced by the scripts beside it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
unset PYTHONPATH

# Away from the checkout, `import ckptstore` finds what was installed, in child processes too.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# use_environment NAME PACKAGE...
# Sets $environment and $python. Unless the same recipe has made build/NAME before, installs the
# packages there from conda-forge, and then calls the script's own function `furnish`.
use_environment() {
  environment=$root/build/$1
  python=$environment/bin/python
  shift
  local recipe
  recipe=$(echo "$@" && declare -f furnish && cat "$root/requirements/test.txt")
  [[ $(cat "$environment/ready" 2> /dev/null) != "$recipe" ]] || return 0
  if ! command -v micromamba > /dev/null; then
    echo "$0 needs micromamba (https://mamba.readthedocs.io) to install $*" >&2
    exit 1
  fi
  rm -rf "$environment"
  mkdir -p "$root/build"
  # These scripts may run at the same time, and micromamba has one cache of packages.
  flock "$root/build/micromamba.lock" micromamba create --quiet --yes --prefix "$environment" \
    --override-channels -c conda-forge pip "$@" >&2
  furnish >&2
  echo "$recipe" > "$environment/ready"
}

pip_install() {
  "$python" -m pip install --quiet "$@"
}

# An environment that is used again has the same version of the package, from other sources.
install_afresh() {
  "$python" -m pip uninstall --quiet --yes ckptstore 2> /dev/null
  pip_install --no-cache-dir "$1"
}

run_tests() {
  "$python" -c 'import ckptstore, sys; assert ckptstore.__file__.startswith(sys.prefix)'
  "$python" -m pytest -c "$root/pyproject.toml" -p no:cacheprovider "$@"
}
