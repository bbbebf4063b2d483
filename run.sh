#!/usr/bin/env bash
# Sets up the environment if need be, then calls `asr-recipe run` with the same arguments.
# With --setup-only it stops after the set-up, which is the only part that needs a network.
set -euo pipefail
python=$("$(dirname "$0")/local/setup.sh")
for argument in "$@"; do
  if [ "$argument" = --setup-only ]; then exit 0; fi
done
exec "$python" -P -m asr_recipe run "$@"
