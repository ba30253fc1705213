#!/bin/sh
# Usage: run.sh BUILD COMMAND...
# Runs the command, and fails if it does or if a sanitizer reported in any process under it. Ranks
# and servers are processes of their own, and many a test expects one to die.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
reports=$(cd "$1" && pwd)/reports
shift
rm -rf "$reports"
mkdir "$reports"

# Some tests ask for more memory than there is, and expect an error.
common="log_path=$reports/report:allocator_may_return_null=1"
export ASAN_OPTIONS="$common:quarantine_size_mb=16"  # More makes each fork of a rank slow.
export UBSAN_OPTIONS="$common:print_stacktrace=1"
export TSAN_OPTIONS="$common:suppressions=$here/thread.supp"
status=0
"$@" || status=$?
if grep -rl SUMMARY "$reports"; then
  cat "$reports"/*
  status=1
fi
exit "$status"
