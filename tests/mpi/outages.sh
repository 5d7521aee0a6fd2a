#!/usr/bin/env bash
# outages.sh LAUNCH SLOWNET PROGRAM
set -euo pipefail
launch=$1 slownet=$2 program=$(realpath "$3")
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/../support/expect.sh"

# verdicts COMMAND...: also prints how many ranks passed.
verdicts() {
  { timeout 90 "$@" 2>&1 || true; } | awk '{ print } /passed$/ { n++ } END { print n + 0, "verdicts" }'
}

expect 0 '^2 verdicts' verdicts "$launch" 3 "$program" stop
if [[ ${MPIRUN:-mpirun} != mpirun ]] || ! command -v tc >/dev/null || ((EUID != 0)) ||
  ! unshare --net --mount true 2>/dev/null; then
  echo "SKIP: links that are slow or cut need root, network namespaces, iproute2 and Open MPI"
  exit 0
fi
expect 0 '^3 verdicts' verdicts "$slownet" 3 100mbit "$program" cut
expect 0 '^2 verdicts' verdicts "$slownet" 2 2mbit "$program" slow
