#!/usr/bin/env bash
# Run the kernel tests under a sanitizer. Further arguments go to pytest. On a GPU, -n may hang.
set -euo pipefail
cd "$(dirname "$0")/.."

tool=${1:-}
shift || true
case $tool in
  cpu) # AddressSanitizer and UBSan, on a build of its own
    cmake -S . -B build-sanitize -DORTOPS_CUDA=OFF -DORTOPS_SANITIZE=ON --log-level=WARNING
    cmake --build build-sanitize --target ortops --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-2}"
    # Python is not built with ASan, and ASan must find the C++ runtime to follow exceptions.
    runtimes="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)"
    # Left out: tests that measure memory, which ASan holds on to, and those that import torch.
    ORTOPS_TEST_LIBRARY=$PWD/build-sanitize/libortops.so LD_PRELOAD=$runtimes \
      ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
      exec python3 -m pytest tests/operators -q --capture=sys \
      -k "not cuda and not memory and not scratch and not torch" "$@"
    ;;
  memcheck) tests=tests/operators ;;
  racecheck) tests=tests/operators/kernels ;;
  *)
    echo "usage: $0 cpu|memcheck|racecheck [pytest arguments]" >&2
    exit 2
    ;;
esac

# Without a GPU every test would be skipped, which is no pass.
PYTHONPATH=tests${PYTHONPATH:+:$PYTHONPATH} python3 -c \
  'import devices, sys; devices.has_gpu() or sys.exit("error: no CUDA GPU")'
exec compute-sanitizer --tool "$tool" --target-processes all --error-exitcode 1 \
  --report-api-errors no --print-limit 10 \
  python3 -m pytest "$tests" -q -m sanitize -k cuda --tb=line "$@"
