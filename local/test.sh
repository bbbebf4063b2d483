#!/usr/bin/env bash
# Sets up .venv if need be, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
exec "$(local/setup.sh dev)" -m pytest -n 2 --dist loadfile "$@"
