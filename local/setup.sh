#!/usr/bin/env bash
# Prints the path of a Python that has asr-recipe: the active one if it does, or else the checkout's .venv,
# which is made or brought up to date first. `setup.sh dev` always uses .venv, and adds the tools for testing.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
extra=${1:-base}

active=$(command -v python3 || true)
if [ "$extra" = base ] && [ -n "$active" ] && [ "$active" != "$venv/bin/python3" ] &&
  "$active" -P -c 'import importlib.metadata as m; m.version("asr-recipe")' 2>/dev/null; then
  echo "Using the asr-recipe that is installed for $active" >&2
  echo "$active"
  exit
fi

wanted="$root $(cat "$root/pyproject.toml" "$root/local/constraints.txt" | cksum)"
if [ "$(cat "$venv/.installed-$extra" 2>/dev/null)" != "$wanted" ]; then
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    for python in python3 python3.14 python3.13 python3.12 python3.11 ""; do
      if [ -z "$python" ]; then
        echo "error: asr-recipe needs a Python from 3.11 to 3.14, and none is on the PATH" >&2
        exit 1
      fi
      if "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null; then break; fi
    done
    "$python" -m venv --clear "$venv" >&2
  fi
  echo "Installing asr-recipe into $venv. On Linux, PyTorch is a download of about 3 GB" >&2
  target=$root
  if [ "$extra" = dev ]; then target="${root}[dev]"; fi
  "$venv/bin/python" -m pip install -c "$root/local/constraints.txt" -e "$target" >&2
  echo "$wanted" | tee "$venv/.installed-base" >"$venv/.installed-$extra"
fi
echo "$venv/bin/python"
