#!/bin/sh
# Installs what building and testing gradkv needs on Debian 12 or Ubuntu 24.04, or newer.
# With --dev, also the linters, the sanitizers, ccache and the examples' data. Does nothing, and
# needs no root, when all is there.
set -eu

packages="g++ cmake ninja-build make python3-dev python3-venv libspdlog-dev libhwy-dev
  libxxhash-dev libgtest-dev libgmock-dev librapidcheck-dev openmpi-bin pkgconf libgrpc++-dev
  libprotobuf-dev protobuf-compiler protobuf-compiler-grpc libcli11-dev nlohmann-json3-dev
  prometheus-cpp-dev libpugixml-dev iproute2 openssl"
case "${1:-}" in
  "") ;;
  --dev) packages="$packages clang-22 libclang-rt-22-dev llvm-22 clang-format-22 clang-tidy-22
    ccache fortunes-min wordnet-base" ;;
  *) echo "usage: $0 [--dev]" >&2; exit 2 ;;
esac

if ! command -v apt-get >/dev/null; then
  echo "This script needs apt. Install the like of these yourself:" $packages >&2
  exit 1
fi

missing=
for package in $packages; do
  if [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
    missing="$missing $package"
  fi
done
[ -n "$missing" ] || exit 0

sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
echo "Installing$missing"
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
