#!/bin/sh
# Everything that needs a GPU, within 10 minutes; one is enough. Arguments go to pytest.
# Without a GPU it fails, where pytest alone would skip. Its status is 1 if a test fails, and else 2 if speed falls short.
cd "$(dirname "$0")/../.." || exit
python=${PYTHON:-python}
unset PYTHONDONTWRITEBYTECODE

verdict() {
  case $1 in
    0) echo passed ;;
    124 | 137) echo "FAILED, since it ran out of time" ;;
    *) echo FAILED ;;
  esac
}

REQUIRE_GPU=1 timeout --kill-after 10 420 "$python" -m pytest tests/nccl -k cuda -rfEs --numprocesses 6 --timeout 200 "$@"
correctness=$?
timeout --kill-after 10 150 "$python" benchmarks/gpu.py --check
speed=$?

printf '\ncorrectness: %s\nspeed: %s\n' "$(verdict $correctness)" "$(verdict $speed)"
[ $correctness = 0 ] || exit 1
[ $speed = 0 ] || exit 2
