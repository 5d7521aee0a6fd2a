#!/usr/bin/env bash
# programs.sh LAUNCH PRELOAD SHIMMED EXAMPLE BENCH BENCH_ALONE: programs on the emulator.
set -euo pipefail
launch=$1 preload=$2 shimmed=$3 example=$4 bench=$5 alone=$6
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/../support/expect.sh"

libraries=$(mktemp -d)
trap 'rm -rf "$libraries"' EXIT
under_shim=(env LD_PRELOAD="$preload" LD_LIBRARY_PATH="$libraries" PULSELOCO_LOSSLESS=1)
emulated=$(realpath "$(dirname "$shimmed")")/emulator/libpulseloco_cuda.so
soname=$(readlink "$emulated")
touch "$libraries/$soname"
expect 0 passed "$launch" 3 "${under_shim[@]}" "$shimmed" unloadable
ln -sf "$emulated" "$libraries/$soname"
expect 0 'rank 0: calls: 4 gated, 2 lossless, 2 dense for NaN' \
  "$launch" 3 "${under_shim[@]}" PULSELOCO_REPORT=1 "$shimmed"

expect 0 'round 5: [1-9][0-9]{3,4} entries' "$launch" 2 "$example"

expect 0 '^65536 +[0-9.]+ +Pass' "$launch" 2 "$bench" -d cuda -c -m 64K:64K -i 1 -x 0 --fused
"$launch" 2 "$bench" -d cuda --json -c -m 64K:64K -i 1 -x 0 --tensors 9 | python3 -c '
import json, sys
report = json.load(sys.stdin)
assert report["results"][0]["validation"] == "Pass"
assert {"gate", "encode", "decode", "commit", "copy"} <= {row["kernel"] for row in report["kernels"]}'
expect 0 '^gate +1( +[0-9.]+){3}$' "$alone" -d cuda -c -m 16K:16K -i 1 -x 0
expect 1 'built without MPI' "$alone"
