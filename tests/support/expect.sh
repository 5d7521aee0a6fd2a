# shellcheck shell=bash

# expect STATUS PATTERN COMMAND...: the command exits with STATUS, and prints a matching line.
# A STATUS of "failure" is any but 0.
expect() {
  local wanted=$1 pattern=$2 status=0 output
  shift 2
  output=$("$@" 2>&1) || status=$?
  [[ $wanted == failure && $status != 0 ]] && wanted=$status
  if [[ $status != "$wanted" ]] || ! grep -qE -- "$pattern" <<<"$output"; then
    printf '%s\n%s\n' "$*" "$output"
    echo "wanted status $wanted and /$pattern/; the status was $status"
    exit 1
  fi
}
