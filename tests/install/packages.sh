#!/usr/bin/env bash
# Installs ckptstore with pip from a wheel, the sdist and a git URL, each into an empty
# environment, and uses it from outside the checkout. The git URL gives the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m build --outdir dist "$root" > build.log 2>&1 || { cat build.log; exit 1; }

for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
  "$python" -m venv --clear environment
  environment/bin/python -m pip install --quiet --no-cache-dir "$source"
  environment/bin/python "$root/examples/demo.py" > demo.log
  grep -q "still tied: True" demo.log
  environment/bin/ckptstore verify "$root/tests/golden/v1/arrays"
  package=$(echo environment/lib/python*/site-packages/ckptstore)
  ls "$package"/{py.typed,_core.pyi,licenses/LICENSE.xxhash,licenses/LICENSE.yyjson} > /dev/null
  echo "installed from $source: OK"
done
