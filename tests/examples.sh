#!/usr/bin/env bash
# examples.sh LAUNCH MINIMAL FINETUNE JOIN_RUN [--brief]: the examples train, and explain bad input.
# --brief runs the same code, but too few steps to judge the training. It is for sanitized builds.
set -euo pipefail
launch=$1 minimal=$2 finetune=$3 join_run=$4
here=$(dirname "$0")
# shellcheck source=tests/support/expect.sh
source "$here/support/expect.sh"

expect 0 'round 5: sent [0-9.]+% of the entries' "$launch" 3 "$minimal"

# Two jobs train at once. Either may be the first to finish, so each then joins again and ends there.
run=$(mktemp -d)
trap 'rm -rf "$run"' EXIT
expect 0 'paris finished' "$launch" 2 "$join_run" "$run" paris 10 &
expect 0 'lima finished' "$launch" 3 "$join_run" "$run" lima 10
wait $!
ending=$("$launch" 2 "$join_run" "$run" paris 0 2>&1 | grep -oE 'finished at outer step [0-9]{2,}, .*')
expect 0 "lima ${ending//+/\\+}\$" "$launch" 3 "$join_run" "$run" lima 0

if [[ ${5:-} == --brief ]]; then
  train=("$launch" 2 "$finetune" --pretraining-steps 2 --rounds 2 --lr 3e-5)
  expect 0 '^the gate +[0-9.]+ ' "${train[@]}"
  expect 0 '^dithered +[0-9.]+ ' "${train[@]}" --dither 2
else
  train=("$launch" 2 "$finetune" --pretraining-steps 100 --rounds 15 --lr 3e-5)
  expect 0 '^the gate +[0-9.]+ +(8|9|10)[0-9]\.' "${train[@]}"
  expect 0 '^dithered +[0-9.]+ +(9|10)[0-9]\.' "${train[@]}" --dither 2
  expect 0 '^dithered +[0-9.]+ +(9|10)[0-9]\.' "${train[@]}" --lean
fi
expect 1 'dither is 3' "$launch" 2 "$finetune" --dither 3
expect 0 '11358 bytes of text' "$launch" 1 "$finetune" --pretraining-steps 0 --rounds 1 --lr 3e-5 \
  "$here/../LICENSE"
expect 1 'cannot read no-such-file' "$launch" 2 "$finetune" no-such-file
expect 1 'the text has 0 bytes' "$launch" 2 "$finetune" /dev/null
expect 1 'mantissa_bits is 24' "$launch" 2 "$finetune" --mantissa-bits 24
expect 2 '--rounds is "many"' "$launch" 2 "$finetune" --rounds many
