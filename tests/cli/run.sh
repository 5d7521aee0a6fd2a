#!/usr/bin/env bash
# run.sh COMMAND TRAINER: this folder's tests, under the first Python that has what they need.
set -euo pipefail
PULSELOCO_COMMAND=$(realpath "$1")
PULSELOCO_TRAINER=$(realpath "$2")
export PULSELOCO_COMMAND PULSELOCO_TRAINER
cd "$(dirname "$0")"
for python in /usr/bin/python3 python3; do
  if "$python" -c 'import numpy, xxhash, zstandard' 2>/dev/null; then
    exec "$python" -B -m unittest
  fi
done
echo "needs Python with numpy, xxhash and zstandard"
exit 77
