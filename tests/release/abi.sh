#!/usr/bin/env bash
# abi.sh check|record LIBDIR INCLUDEDIR: compares installed libraries, built by gcc for x86-64 with
# Open MPI and debug information, with the baseline. Additions pass; record them at each release.
set -euo pipefail
baseline=$(dirname "$0")/abi action=$1 libdir=$2 includedir=$3
# shellcheck source=tests/support/expect.sh
source "$(dirname "$0")/../support/expect.sh"

describe() {
  abidw --headers-dir "$includedir" --drop-private-types --exported-interfaces-only \
    --drop-undefined-syms --no-corpus-path --no-comp-dir-path --no-elf-needed --no-show-locs \
    --short-locs --type-id-style hash --suppressions "$baseline/private.ini" "$libdir/$1.so"
}

compare() { abidiff --no-added-syms --no-default-suppression "$@"; }

for library in libpulseloco{,_mpi,_cuda,_shim}; do
  if [[ $action == record ]]; then
    describe "$library" >"$baseline/$library.xml"
  else
    describe "$library" >"$libdir/$library.xml"
    compare "$baseline/$library.xml" "$libdir/$library.xml"
  fi
done

# Without debug information only the symbols would be compared, so a planted change must be seen.
if [[ $action == check ]]; then
  sed "s/\(PULSE_CODEC_FAST' value='\)1/\12/" "$baseline/libpulseloco.xml" >"$libdir/planted.xml"
  expect failure PULSE_CODEC_FAST compare "$libdir/planted.xml" "$libdir/libpulseloco.xml"
fi
