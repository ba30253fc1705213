#!/bin/sh
# Usage: quick.sh BUILD
# The tests of `make sanitize-quick`: those that reach the most code in the least time.
set -eu
"$1/tests/unit/unit_test" --gtest_brief=1 --gtest_filter='-*.EveryRuleAndOption*'

filter=
for backend in local_3 device_emu_1x3; do
  filter="$filter:*.ARandomSequence*/$backend:*Refused*/$backend:*ACheckpointInANew*/$backend"
done
GRADKV_LOG=error "$1/tests/conformance/conformance_test" --gtest_brief=1 \
  --gtest_filter="$filter"

tests=$(dirname "$0")/..
PYTHONPATH="$tests" python3 "$tests/fuzz/run.py" "$1" checkpoint model readings --inputs 1000
