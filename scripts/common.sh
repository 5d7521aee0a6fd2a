# shellcheck shell=bash
# What the scripts share. Sourcing this sets $root to the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
core_packages=(gcc libc6-dev meson ninja-build pkg-config libzstd-dev libxxhash-dev libjansson-dev)
# shellcheck disable=SC2034
build_packages=("${core_packages[@]}" libopenmpi-dev openmpi-bin)
# shellcheck disable=SC2034
test_packages=(libcriterion-dev libsimde-dev python3-mpi4py python3-numpy python3-xxhash
  python3-zstandard iproute2 nftables)
# shellcheck disable=SC2034
python_packages=("${build_packages[@]}" python3-venv g++)
# shellcheck disable=SC2034
lint_packages=("${build_packages[@]}" libcriterion-dev libsimde-dev git clang clang-format clang-tidy
  jq shellcheck libc6-dev-arm64-cross python3-venv)

# need PACKAGE...: installs those that are missing.
need() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so make sure of these packages yourself: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|$'\n')installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "There is no sudo here. As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
  # One unreachable source fails the update, though the packages may be there.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Stops at once unless the two tools that apt-get cannot install are here. Without them, the tests
# of GPUs and of buckets would only be skipped.
need_cuda_and_micromamba() {
  if ! command -v nvcc >/dev/null && [[ ! -x /usr/local/cuda/bin/nvcc ]]; then
    echo "This needs the CUDA toolkit, with NCCL, and nvcc on the PATH. It needs no GPU." >&2
    return 1
  fi
  if ! command -v micromamba >/dev/null; then
    echo "This needs micromamba on the PATH, to install programs from conda-forge." >&2
    return 1
  fi
}

stop_background() {
  local job
  for job in $(jobs -pr); do kill -- "-$job" || true; done
}

# in_background COMMAND...: starts it, and sets $!. It and its children end with this script.
in_background() {
  trap stop_background EXIT
  set -m # gives the job a process group of its own
  "$@" </dev/null &
  set +m
}

# quietly COMMAND...: shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    echo "$output" >&2
    return 1
  }
}

# configure DIRECTORY [MESON_OPTION...]
configure() {
  local directory=$1
  shift
  echo "Building in ${directory#"$root"/}"
  if [[ -f $directory/build.ninja ]]; then
    quietly meson setup --reconfigure "$directory" "$root" "$@"
  else
    quietly meson setup "$directory" "$root" "$@"
  fi
}

# build DIRECTORY [MESON_OPTION...]
build() {
  configure "$@"
  quietly meson compile -C "$1"
}

# run_tests DIRECTORY [MESON_TEST_OPTION...]: also shows what the suites counted and skipped.
run_tests() {
  local directory=$1
  shift
  meson test -C "$directory" --no-rebuild --print-errorlogs "$@"
  grep -aE '^\[SKIP\]|^SKIP:|Synthesis:| ran, and ' "$directory/meson-logs/testlog.txt" || true
}
