#!/usr/bin/env bash
# `meson dist` packs the last commit, and that builds as a subproject.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/support/expect.sh
source "$here/../support/expect.sh"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

expect 0 'Build targets' meson setup "$stage/dist" "$here/../.." -Dcuda=disabled -Dtests=disabled
expect 0 Created meson dist -C "$stage/dist" --no-tests --allow-dirty --formats gztar
cp -r "$here/consumer" "$here/../../examples/minimal.c" "$stage"
mkdir -p "$stage/consumer/subprojects/pulseloco"
tar -xf "$stage"/dist/meson-dist/*.tar.gz -C "$stage/consumer/subprojects/pulseloco" --strip-components 1
expect 0 'pulseloco *: YES' meson setup "$stage/build" "$stage/consumer" --force-fallback-for pulseloco \
  -Dpulseloco:cuda=disabled
expect 0 Linking meson compile -C "$stage/build" minimal alone
expect 0 'round 5' "$here/../../scripts/launch" 2 "$stage/build/minimal"
expect 0 'summed in C\+\+' "$stage/build/alone"
echo "The release archive builds as a subproject."
