#!/usr/bin/env bash
# installed.sh BUILD_DIRECTORY: what `meson install` gives is enough to build programs against.
# The build must have MPI and CUDA.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
# shellcheck source=tests/support/expect.sh
source "$root/tests/support/expect.sh"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

meson install -C "$1" --no-rebuild --quiet --destdir "$stage"
libdir=$(dirname "$(find "$stage" -name libpulseloco.so)")
includedir=$(dirname "$(find "$stage" -name pulseloco.h)")
prefix=$(dirname "$includedir")
sed -i "s|^prefix=.*|prefix=$prefix|" "$libdir"/pkgconfig/*.pc
export PKG_CONFIG_PATH=$libdir/pkgconfig PATH=$prefix/bin:$PATH
read -ra flags <<<"$(pkg-config --cflags --libs pulseloco-mpi pulseloco-cuda)"

for header in "$includedir"/*.h; do
  for compiler in 'gcc -std=c99 -x c' 'clang -std=c11 -x c' 'g++ -std=c++11 -x c++' 'clang++ -std=c++17 -x c++'; do
    # shellcheck disable=SC2046,SC2086
    echo "#include <${header##*/}>" | $compiler -Wall -Wextra -Wpedantic -Werror -fsyntax-only \
      -DOMPI_SKIP_MPICXX $(pkg-config --cflags pulseloco-mpi pulseloco-cuda) -
  done
done

# exports_only PATTERN LIBRARY
exports_only() {
  if nm -D --defined-only -j "$2" | grep -vE "$1"; then
    echo "$2 should not export those"
    exit 1
  fi
}
version=$(pkg-config --modversion pulseloco)
for library in libpulseloco{,_mpi,_cuda}.so; do
  expect 0 "soname: \[$library\.${version%.*}\]" readelf -d "$libdir/$library"
  exports_only '^pulse_' "$libdir/$library"
done
exports_only '^(pulse_shim|MPI)_' "$libdir/libpulseloco_shim.so"

cc "$root/examples/minimal.c" -o "$stage/minimal" "${flags[@]}" -lm -Wl,-rpath,"$libdir"
expect 0 'round 5' "$root/scripts/launch" 2 "$stage/minimal"
cc "$root/examples/gpu.c" -o "$stage/gpu" "${flags[@]}" -lm -Wl,-rpath,"$libdir"
expect failure 'no usable GPU' "$root/scripts/launch" 1 env CUDA_VISIBLE_DEVICES= "$stage/gpu"
expect 0 "^pulseloco $version\$" pulseloco --version
expect 0 'nothing was ever bound' "$root/scripts/launch" 2 env PULSELOCO_REPORT=1 \
  LD_PRELOAD="$libdir/libpulseloco_shim.so" pulseloco-bench -m 4K -i 1

cp -r "$here/consumer" "$root"/examples/{minimal,gpu}.c "$stage"
expect 0 'Build files' cmake -S "$stage/consumer" -B "$stage/cmake" -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
expect 0 Linking cmake --build "$stage/cmake"
expect 0 'round 5' "$root/scripts/launch" 2 "$stage/cmake/minimal"
expect 0 'summed in C\+\+' "$stage/cmake/alone"

LD_LIBRARY_PATH=$libdir /usr/bin/python3 -B "$here/snippets.py"
echo "The installed libraries serve pkg-config, CMake and the manual's snippets."
