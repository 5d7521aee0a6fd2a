#!/usr/bin/env bash
# installed.sh BUILD_DIRECTORY: what `meson install` gives is enough to build a program against.
# The build must have MPI and CUDA.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=tests/support/expect.sh
source "$root/tests/support/expect.sh"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

meson install -C "$1" --no-rebuild --quiet --destdir "$stage"
libdir=$(dirname "$(find "$stage" -name libpulseloco.so)")
includedir=$(dirname "$(find "$stage" -name pulseloco.h)")
read -ra flags <<<"-I$includedir -L$libdir $(PKG_CONFIG_PATH=$libdir/pkgconfig \
  pkg-config --cflags --libs pulseloco-mpi)"
read -ra cuda_flags <<<"$(PKG_CONFIG_PATH=$libdir/pkgconfig pkg-config --cflags --libs pulseloco-cuda)"

for header in "$includedir"/*.h; do
  cc -std=c11 -Wall -Wextra -Wpedantic -Werror -fsyntax-only "${flags[@]}" \
    "${cuda_flags[@]}" -x c "$header"
done
if nm -D --defined-only -j "$libdir"/libpulseloco{,_mpi,_cuda}.so | grep -vE '^pulse_|:$|^$'; then
  echo "those exported symbols lack the pulse_ prefix"
  exit 1
fi
cc "$root/examples/minimal.c" -o "$stage/minimal" "${flags[@]}" -lm -Wl,-rpath,"$libdir"
expect 0 'round 5' "$root/scripts/launch" 2 "$stage/minimal"
cc "$root/examples/gpu.c" -o "$stage/gpu" "${flags[@]}" "${cuda_flags[@]}" -lm -Wl,-rpath,"$libdir"
expect failure 'no usable GPU' "$root/scripts/launch" 1 env CUDA_VISIBLE_DEVICES= "$stage/gpu"
expect 0 '^pulseloco [0-9]' "$(find "$stage" -name pulseloco -type f)" --version
bench=$(find "$stage" -name pulseloco-bench)
expect 0 'nothing was ever bound' "$root/scripts/launch" 2 env PULSELOCO_REPORT=1 \
  LD_PRELOAD="$libdir/libpulseloco_shim.so" "$bench" -m 4K -i 1
echo "The installed libraries build and run a program."
