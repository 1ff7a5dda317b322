#!/usr/bin/env bash
# Builds the ops, then checks and times them, inference and training on a GPU. It needs no network, and installs
# nothing: only nvcc, a C++ compiler, setuptools and the package's dependencies. Arguments go to the op's benchmark.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
device=${DEVICE:-cuda}
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT

cp -r "$root/src" "$root/setup.py" "$build_directory"
cd "$build_directory"
rm -f src/rfcn3000/ops/*.so
"$python" setup.py --quiet build_ext --build-lib src --parallel 2
export PYTHONPATH="$build_directory/src:$root${PYTHONPATH:+:$PYTHONPATH}"

"$python" -m scripts.check_op "$device"
"$python" -m scripts.check_model "$device"
"$python" -m scripts.check_training "$device"
"$python" -m benchmarks.ps_roi --device "$device" "$@"
"$python" -m benchmarks.ps_roi --device "$device" --backward "$@"
if command -v compute-sanitizer >/dev/null; then
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 "$python" -m scripts.check_op "$device" --no-graph
else
    echo "SKIPPED: compute-sanitizer"
fi
