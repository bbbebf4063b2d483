#!/usr/bin/env bash
# Installs HEAD in the three ways that a user can, and runs a short demo through every stage with each.
# They share the environment that the clone's run.sh makes, which has the declared dependencies and nothing else.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
PATH=${PATH//"${VIRTUAL_ENV:-none}/bin:"/} # run.sh would use an active environment
export PIP_QUIET=1 PIP_COMPILE=0 # most modules are never imported

demo() {
  local name=$1
  shift
  echo "==== $name"
  "$@" work_dir="$name" train.max_steps=3 'augment.speeds=[1.0]' 'decode.methods=[greedy]'
  ls "$name"/exp/{model/model.safetensors,results.json,report.html,onnx/encoder.onnx}
}

git clone --quiet "$root" "a clone"
bin="$scratch/a clone/.venv/bin"
demo clone "a clone/run.sh"

"$bin/pip" wheel --no-deps "./a clone"
rm -r "a clone"/{asr_recipe,conf} # what follows must not lean on the sources
"$bin/pip" install --force-reinstall --no-deps asr_recipe-*.whl
demo wheel "$bin/asr-recipe" run model.causal=true

"$bin/pip" install --force-reinstall --no-deps "git+file://$root"
mkdir spawn # as on macOS
echo 'import multiprocessing; multiprocessing.set_start_method("spawn")' >spawn/sitecustomize.py
PYTHONPATH=$scratch/spawn demo git "$bin/asr-recipe" run data.workers=1
