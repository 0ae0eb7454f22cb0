#!/usr/bin/env bash
# Fuzzes each file reader with libFuzzer, under ASan and UBSan. An input that fails is left in FOLDER.
#
# usage: run.sh FOLDER [SECONDS]      It needs clang 16 or later with its sanitizers, which $CLANG may name.
set -euo pipefail

root=$(realpath "$(dirname "$0")/../..")
mkdir -p "$1"
cd "$1"
"${CLANG:-clang++}" -std=c++20 -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  -I"$root/include" -I"$root/tests" -isystem /usr/include/eigen3 "-DLAMINATE_TEST_DATA=\"$root/tests/data\"" \
  "$root/tests/fuzz/fuzzer.cpp" -o fuzzer
readers=(safetensors tokens config adapter checkpoint)
mkdir -p "${readers[@]}"
printf '%s\n' "${readers[@]}" | xargs -I{} --max-procs="${JOBS:-$(nproc)}" bash -c \
  'LAMINATE_READER=$0 ./fuzzer -max_total_time=$1 -timeout=10 -malloc_limit_mb=512 -artifact_prefix=$0- $0 2>$0.log
   status=$?; echo "$0: $(tail -n 1 $0.log)"; exit $status' {} "${2:-600}"
