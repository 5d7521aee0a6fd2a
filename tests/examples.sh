#!/usr/bin/env bash
# examples.sh LAUNCH MINIMAL FINETUNE: the examples train, and explain bad input.
set -euo pipefail
launch=$1 minimal=$2 finetune=$3
here=$(dirname "$0")
# shellcheck source=tests/support/expect.sh
source "$here/support/expect.sh"

expect 0 'round 5: sent [0-9.]+% of the entries' "$launch" 3 "$minimal"

short=(--pretraining-steps 100 --rounds 15 --lr 3e-5)
expect 0 '^the gate +[0-9.]+ +(8|9|10)[0-9]\.' "$launch" 2 "$finetune" "${short[@]}"
expect 0 '^dithered +[0-9.]+ +(9|10)[0-9]\.' "$launch" 2 "$finetune" "${short[@]}" --dither 2
expect 1 'dither is 3' "$launch" 2 "$finetune" --dither 3
expect 0 '11358 bytes of text' "$launch" 1 "$finetune" --pretraining-steps 0 --rounds 1 \
  "$here/../LICENSE"
expect 1 'cannot read no-such-file' "$launch" 2 "$finetune" no-such-file
expect 1 'the text has 0 bytes' "$launch" 2 "$finetune" /dev/null
expect 1 'mantissa_bits is 24' "$launch" 2 "$finetune" --mantissa-bits 24
expect 2 '--rounds is "many"' "$launch" 2 "$finetune" --rounds many
