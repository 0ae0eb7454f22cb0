#!/usr/bin/env bash
# usage: compile_time.sh      Prints the CPU seconds that g++ and nvcc take over the first lesson, and over the same
# lesson with its Repeat set to 1 and to 96 blocks.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
TIMEFORMAT='%U + %S s'

for blocks in 2 1 96; do
  sed "s/Repeat<2, Block>/Repeat<$blocks, Block>/" "$root/examples/01_first_model.cpp" >"$scratch/lesson.cpp"
  grep -q "Repeat<$blocks, Block>" "$scratch/lesson.cpp"
  printf 'g++, %s blocks: ' "$blocks"
  time g++ -std=c++20 -O3 -march=native -fopenmp -I"$root/include" -isystem /usr/include/eigen3 \
    -c "$scratch/lesson.cpp" -o "$scratch/lesson.o"
  command -v nvcc >/dev/null || continue
  printf 'nvcc, %s blocks: ' "$blocks"
  time nvcc -x cu -std=c++20 -O3 -gencode=arch=compute_90a,code=sm_90a -I"$root/include" \
    -c "$scratch/lesson.cpp" -o "$scratch/lesson.o"
done
