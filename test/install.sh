#!/usr/bin/env bash
# Installs HEAD into a new environment, from a wheel and then from a git URL, and compiles attention with each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

pip() { env/bin/pip --quiet --disable-pip-version-check "$@"; }

check() {
  rm -rf dump
  env/bin/layout-compile "$root/samples/small_attention.mlir" --target=gfx942 -o attention.vmfb \
    --iree-hal-dump-executable-intermediates-to=dump
  grep -q v_mfma dump/*.rocmasm
  # Every module of the checkout must have been packaged.
  site=$(env/bin/python -c 'import layout_passes; print(layout_passes.__path__[0])')
  diff <(cd clone && find -L layout_passes -name '*.py' | sort) \
    <(cd "$site/.." && find layout_passes -name '*.py' | sort)
  echo "installed from $1: compiles attention"
}

"${PYTHON:-python3}" -m venv env
git clone --quiet "$root" clone
pip wheel --no-deps --wheel-dir wheels ./clone
pip install wheels/*.whl
check "a wheel"

pip uninstall --yes layout-passes
pip install "git+file://$root"
check "a git URL"
