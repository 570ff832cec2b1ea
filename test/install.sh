#!/usr/bin/env bash
# Installs HEAD into a new environment, from a wheel and then from a git URL, and compiles attention with each.
# PYTHON names the interpreter, as in `make test-install PYTHON=python3.14`.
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
  LAYOUT_CACHE_MB=0 env/bin/python -W error -c 'if True:
    import numpy as np
    from layout_passes.pipelines import scaled_dot_product_attention
    ones = np.ones((2, 20, 16), np.float16)
    assert np.allclose(scaled_dot_product_attention(ones, ones, 3 * ones), 3, atol=0.01)'
  # Every module and program of the checkout must have been packaged.
  site=$(env/bin/python -c 'import layout_passes; print(layout_passes.__path__[0])')
  diff <(cd clone && find -L layout_passes -name '*.py' -o -name '*.mlir' | sort) \
    <(cd "$site/.." && find layout_passes -name '*.py' -o -name '*.mlir' | sort)
  echo "installed from $1: compiles and computes attention"
}

"${PYTHON:-python3}" -m venv env
git clone --quiet "$root" clone
pip wheel --no-deps --wheel-dir wheels ./clone
pip install wheels/*.whl
check "a wheel"
LAYOUT_CACHE_MB=0 env/bin/layout-run --self-test --quiet --only=f16-d64 --only='mlir-*'
env/bin/layout-tune "$root/samples/small_attention.mlir" --target=gfx942 --candidates=2 --quiet --save=candidates.zip

pip uninstall --yes layout-passes
pip install "git+file://$root"
check "a git URL"
