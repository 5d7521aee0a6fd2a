#!/usr/bin/env bash
# bench.sh LAUNCH BENCH: the benchmark validates, keeps its density, and explains bad options.
set -euo pipefail
launch=$1 bench=$2
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/support/expect.sh"

number=' +[0-9.]+'
expect 0 "^1048576$number +Pass$number$number +(4\.9|5\.0)[0-9]$number +1048576 +allgather" \
  "$launch" 2 "$bench" -c -m 512K:1M -i 20
expect 0 '^# Size +Avg Latency\(us\) +Min Latency\(us\) +Max Latency\(us\) +Iterations +Validation' \
  "$launch" 1 "$bench" -f -c -m 4 -i 1
expect 0 "Pass$number$number +100\.00.* split$number$" "$launch" 3 "$bench" -c -m 64K:64K -i 1 -x 0 \
  --fused --tensors 50 --density 1 --mantissa-bits 3 --codec fast --algorithm split --threads 2
expect 0 "^524288($number){6} +Pass$" "$launch" 3 "$bench" --updates -c -m 512K:512K -i 1 -x 0 --tensors 20 --dither 1
expect 0 "Pass($number){5} +allgather($number){2}$" "$launch" 2 "$bench" --lean -c --model smollm2-135m -m 512K -i 1 -x 0 --dither 1
expect 0 "^524288($number){6} +Pass$" "$launch" 2 "$bench" --lean --updates -c -m 512K:512K -i 1 -x 0
expect 0 "^524288 +40($number){4} +Pass$" "$launch" 1 "$bench" --replay 40 -c -m 512K:512K -i 1 -x 0 --tensors 20 --dither 1
"$launch" 2 "$bench" --json -c -m 128K:256K -i 2 --density 20% --tensors 7 | python3 -c '
import json, sys
rows = json.load(sys.stdin)["results"]
assert [row["size"] for row in rows] == [131072, 262144]
assert all(row["validation"] == "Pass" and 0.19 < row["density"] < 0.21 for row in rows)'

expect 0 'usage: ' "$launch" 1 "$bench" --help
for option in --message-size=9:4 --message-size=8G --iterations=0 --density=5 --codec=tiny --model=gpt; do
  expect 2 "${option%=*} is \"${option#*=}\"" "$launch" 1 "$bench" "$option"
done
