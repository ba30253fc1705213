#!/bin/sh
# Installs what building and testing gradkv needs on Debian 12 or Ubuntu 24.04, or newer.
# With --build, only what building needs. With --dev, also the linters, the sanitizers, ccache and
# the examples' data. Does nothing, and needs no root, when all is there.
set -eu

packages="g++ cmake ninja-build make python3-dev python3-venv libspdlog-dev libhwy-dev
  libxxhash-dev pkgconf libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
  libcli11-dev nlohmann-json3-dev prometheus-cpp-dev libpugixml-dev libssl-dev"
for_tests="libgtest-dev libgmock-dev librapidcheck-dev openmpi-bin iproute2 openssl"
mode=${1:-}
case "$mode" in
  --build) ;;
  "" | --dev) packages="$packages $for_tests" ;;
  *) echo "usage: $0 [--build | --dev]" >&2; exit 2 ;;
esac

if ! command -v apt-get >/dev/null; then
  echo "This script needs apt. Install the like of these yourself:" $packages >&2
  exit 1
fi

missing() {
  wanted=$packages
  if [ "$mode" = --dev ]; then
    v=$("$(dirname "$0")/clang-version.sh")
    wanted="$wanted clang-$v libclang-rt-$v-dev llvm-$v clang-format-$v clang-tidy-$v ccache
      fortunes-min wordnet-base"
  fi
  for package in $wanted; do
    if [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
      printf ' %s' "$package"
    fi
  done
}
[ -n "$(missing)" ] || exit 0

sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
missing=$(missing)  # Only now is it known which Clang there is.
echo "Installing$missing"
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
