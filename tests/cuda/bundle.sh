#!/usr/bin/env bash
# The bundle of scripts/test-gpu works where it is moved to, with an empty environment and no build
# tools, on the emulator.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
# shellcheck source=tests/support/expect.sh
source "$root/tests/support/expect.sh"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

"$root/scripts/test-gpu" --bundle "$stage/made"
bundle="$stage/moved here"
mv "$stage/made" "$bundle"
expect 0 '^1?[0-9]\s' du --apparent-size -sm "$bundle"
mkdir "$stage/path"
for tool in bash dirname env tee timeout; do
  ln -s "$(command -v $tool)" "$stage/path"
done
run=(env -i PATH="$stage/path" "$bundle/run" --report "$stage/report")

expect 0 '^== summary' "${run[@]}" --emulator
for name in conformance large nccl sync kernels rounds; do
  expect 0 "^PASS  $name " cat "$stage/report"
done
for name in sanitizer python versus-pytorch; do
  expect 0 "^SKIP  $name " cat "$stage/report"
done
expect 77 '^SKIP: there is no usable GPU' env -i CUDA_VISIBLE_DEVICES= "${run[@]:2}" sync
expect 2 'is not a stage' "${run[@]}" kernel

# A stage that fails is reported, and the next one still runs.
printf '#!/bin/sh\nexit 3\n' >"$bundle/bin/pulseloco-bench"
expect 1 '^PASS  rounds ' "${run[@]}" --emulator kernels rounds
expect 0 '^FAIL  kernels ' cat "$stage/report"
printf '#!/bin/sh\nwhile :; do :; done\n' >"$bundle/bin/pulseloco-bench"
expect 1 '^There is no time left' "${run[@]}" --emulator --seconds 2 kernels
# A library that the bundle lacks is not taken from the build, nor its absence for that of a GPU.
rm "$bundle"/lib/libpulseloco.so.*
expect 1 '^FAIL  sync ' "${run[@]}" --emulator sync
echo "The GPU bundle passes on the emulator."
