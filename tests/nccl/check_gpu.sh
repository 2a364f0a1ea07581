#!/bin/sh
# Everything that needs a GPU; one is enough. Without one it fails, where pytest alone would skip.
cd "$(dirname "$0")/../.." || exit
python=${PYTHON:-python}
REQUIRE_GPU=1 "$python" -m pytest tests/nccl -k cuda -rs || exit
"$python" benchmarks/gpu.py --check
