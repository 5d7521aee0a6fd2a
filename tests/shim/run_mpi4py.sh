#!/usr/bin/env bash
# run_mpi4py.sh LAUNCH PRELOAD: skips unless a Python has an mpi4py on the same MPI as the shim.
set -euo pipefail
launch=$1 preload=$2
here=$(dirname "$0")
# shellcheck source=tests/support/expect.sh
source "$here/../support/expect.sh"

mpi_of() { ldd "$1" | grep -oE 'libmpi(ch)?\.so[.0-9]*' | head -n 1; }
locate='import importlib.util, numpy; print(importlib.util.find_spec("mpi4py.MPI").origin)'
for python in /usr/bin/python3 python3; do
  if module=$($python -c "$locate" 2>/dev/null) &&
    [[ $(mpi_of "$module") == $(mpi_of "${preload##* }") ]]; then
    expect 0 'calls: 1 gated' "$launch" 3 env LD_PRELOAD="$preload" PULSELOCO_REPORT=1 \
      "$python" -m mpi4py "$here/with_mpi4py.py"
    exit
  fi
done
echo "needs NumPy, and mpi4py built on the same MPI"
exit 77
