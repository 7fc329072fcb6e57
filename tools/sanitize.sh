#!/usr/bin/env bash
# Runs the GPU tests of layouts, values and invalid arguments under NVIDIA's compute-sanitizer.
# Usage: tools/sanitize.sh [memcheck|racecheck|synccheck] [pytest options]
set -euo pipefail
cd "$(dirname "$0")/.."
# With the memory pools disabled, every array is a separate allocation, so out-of-bounds accesses
# are detected. -k skips the CUDA graph tests, which need the pools, and the asynchrony tests,
# because an unpooled allocation synchronizes.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 FUZZ_WITHOUT_POOL=1
compute-sanitizer --tool "${1:-memcheck}" --error-exitcode 1 \
    --kernel-name kne=fill --report-api-errors no --target-processes all \
    python -c 'import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main())' \
    -q -m 'gpu and not deep' -k 'not (32_bits or 31_bits or compile or graph or captur or replay or wait)' \
    tests/fault_injection/test_fuzzed_arguments.py tests/core/arrays \
    tests/validation/test_invalid_arguments.py tests/reproducibility \
    tests/core/operations/test_compound_invariants.py tests/integration/test_torch_layers.py \
    "${@:2}"
