#!/bin/sh
# Prints the version of Clang that the checks use: 22, whose formatting CI expects, or the newest
# older one where the system has no 22, as on Ubuntu 24.04.
apt-cache pkgnames clang-tidy- | sed -n 's/^clang-tidy-\([0-9]*\)$/\1/p' | sort -n |
  awk '$1 <= 22 { newest = $1 } END { print newest ? newest : 22 }'
