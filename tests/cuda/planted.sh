#!/usr/bin/env bash
# planted.sh SUITE KERNELS_FOLDER: the suite notices each dropped barrier, and each missing wait.
set -euo pipefail
suite=$1 kernels=$2
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/../support/expect.sh"

expect 0 '^PASS' "$suite" 'in brief'
barriers=$(cat "$kernels"/*.cuh | grep -c '__syncthreads()')
for ((site = 0; site < barriers; site++)); do
  expect 1 '^FAIL' env EMULATOR_FAULT="barrier $site" "$suite" 'in brief'
done
for call in cudaStreamQuery cudaStreamSynchronize cudaStreamWaitEvent; do
  expect 1 '^FAIL' env EMULATOR_FAULT=$call "$suite" 'in brief'
done
