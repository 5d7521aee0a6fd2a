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

# A sized struct may gain fields at its end. libabigail's own rule for that would hide every other
# change to such a struct, so those fields are cut from the description instead.
cut_new_fields() {
  python3 - "$1" "$2" <<'PYTHON'
import sys
import xml.etree.ElementTree as xml

def sized_structs(tree):
    for struct in tree.iter("class-decl"):
        first = struct.find("data-member/var-decl")
        if first is not None and first.get("name") == "size":
            yield struct

released = {each.get("name"): each for each in sized_structs(xml.parse(sys.argv[1]))}
tree = xml.parse(sys.argv[2])
for struct in sized_structs(tree):
    bits = int(released.get(struct.get("name"), struct).get("size-in-bits"))
    for member in struct.findall("data-member"):
        if int(member.get("layout-offset-in-bits")) >= bits:
            struct.remove(member)
    struct.set("size-in-bits", str(min(bits, int(struct.get("size-in-bits")))))
tree.write(sys.argv[2])
PYTHON
}

compare() { abidiff --no-added-syms --no-default-suppression "$@"; }

for library in libpulseloco{,_mpi,_cuda,_shim}; do
  if [[ $action == record ]]; then
    describe "$library" >"$baseline/$library.xml"
  else
    describe "$library" >"$libdir/$library.xml"
    cut_new_fields "$baseline/$library.xml" "$libdir/$library.xml"
    compare "$baseline/$library.xml" "$libdir/$library.xml"
  fi
done

# Without debug information only the symbols would be compared, so a planted change must be seen.
if [[ $action == check ]]; then
  sed "s/\(PULSE_CODEC_FAST' value='\)1/\12/" "$baseline/libpulseloco.xml" >"$libdir/planted.xml"
  expect failure PULSE_CODEC_FAST compare "$libdir/planted.xml" "$libdir/libpulseloco.xml"
fi
