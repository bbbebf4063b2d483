#!/usr/bin/env bash
# Test asr_recipe/loss/k2_adapter.py against a real k2. Needs micromamba and Linux on x86-64, but no GPU.
# The newest k2 on PyPI wants Python 3.9 and torch 1.13, so it gets an environment of its own, outside the checkout.
set -euo pipefail

# Without dependencies, to skip the CUDA libraries that torch does not load on import.
packages=(k2==1.23.4 torch==1.13.1 nvidia-cublas-cu11==11.10.3.66 nvidia-cudnn-cu11==8.5.0.96
  "numpy<2" "safetensors<0.6" graphviz typing_extensions)
environment=${XDG_CACHE_HOME:-$HOME/.cache}/asr-recipe/k2-env

if [[ $(cat "$environment/installed" 2>/dev/null) != "${packages[*]}" ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "$0 needs micromamba on the PATH, to install Python 3.9" >&2
    exit 1
  fi
  rm -rf "$environment"
  micromamba create --quiet --yes --prefix "$environment" --channel conda-forge python=3.9 pip
  "$environment/bin/python" -m pip install --quiet --no-deps --no-compile --no-cache-dir "${packages[@]}"
  echo "${packages[*]}" >"$environment/installed"
fi

LD_LIBRARY_PATH=$environment/lib "$environment/bin/python" -I "$(dirname "$0")/check_k2_adapter.py"
