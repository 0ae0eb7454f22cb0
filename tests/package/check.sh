#!/usr/bin/env bash
# Uses Laminate from outside the tree, in every way that docs/building.md describes.
#
# usage: check.sh BUILD [PART...]      The parts are downstream, pip, headers and gpus; by default all.
#
# BUILD has the trainer built in it. It needs nvcc, git and clang 16 or later with OpenMP, which $CLANG may name.
set -euo pipefail

root=$(realpath "$(dirname "$0")/../..")
build=$(realpath "$1")
shift
clang=${CLANG:-clang++}
jobs=${JOBS:-$(nproc)}
scratch=$(mktemp -d "${TMPDIR:-/tmp}/laminate package.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp -r "$root/tests/package" downstream

# Shows a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || { printf '%s\n' "failed: $*" "$output" && return 1; }
}
export -f quietly

# Builds the downstream project in FOLDER with COMPILER, and runs PROGRAM: on_cpu, without CUDA, or on_gpu.
use() {
  local folder=$1 compiler=$2 program=$3 cuda=(-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON)
  shift 3
  [[ $program == on_cpu ]] ||
    cuda=(-DWITH_CUDA=ON "-DCMAKE_CUDA_HOST_COMPILER=$(command -v "$compiler")" -DCMAKE_CUDA_ARCHITECTURES=80-virtual)
  quietly cmake -S downstream -B "$folder" "-DCMAKE_CXX_COMPILER=$compiler" "${cuda[@]}" "$@"
  quietly cmake --build "$folder" --parallel "$jobs" --target "$program"
  echo "$folder: $("$folder/$program" || touch failed)"
  [[ ! -e failed ]]
}

# Commits the tree as it is to a repository of its own.
make_repository() {
  [[ ! -d repository ]] || return 0
  git init --quiet --initial-branch=main repository
  git -C repository --work-tree="$root" add --all
  git -C repository -c user.name=test -c user.email=test@example.invalid commit --quiet --message=test
}

# Each source of the package and each compiler meets both back ends.
downstream() {
  quietly cmake --install "$build" --prefix "$scratch/first place"
  mv "first place" installed
  quietly cpack --config "$build/CPackConfig.cmake" -B .
  mkdir unpacked
  tar xf laminate-*.tar.gz --strip-components=1 -C unpacked
  diff <(cd installed && find . | sort) <(cd unpacked && find . | sort)
  quietly unpacked/bin/laminate train --model tiny --device cpu --data unpacked/share/doc/laminate/README.md \
    --seq 8 --batch 1 --steps 1 --out run
  use installed-gcc-cuda g++ on_gpu "-DCMAKE_PREFIX_PATH=$scratch/installed"
  use archive-clang-compiled "$clang" on_cpu "-DCMAKE_PREFIX_PATH=$scratch/unpacked" -DCOMPILED=ON

  make_repository
  use git-gcc g++ on_cpu "-DREPOSITORY=file://$scratch/repository"
  use git-clang-cuda "$clang" on_gpu "-DREPOSITORY=file://$scratch/repository"
  local programs
  programs=$(find git-gcc/_deps/laminate-build -name tests -o -name examples -o -name benchmarks -o -name '*.o')
  [[ -z $programs ]] || { echo "FetchContent built some of our own: $programs" && return 1; }
}

# A wheel from a git URL trains on text, and serves a C++ project.
pip() {
  make_repository
  python3 -m venv venv
  quietly venv/bin/pip wheel --no-deps "git+file://${scratch// /%20}/repository"
  quietly venv/bin/pip install laminate-*.whl
  venv/bin/laminate --built-with
  cp -r "$root/tests/data/decoders/llama" model
  venv/bin/python -c 'if True:
    from tokenizers import Tokenizer, models, pre_tokenizers
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "the": 1, "end": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("model/tokenizer.json")'
  echo '{"eos_token": "end"}' >model/tokenizer_config.json
  LAMINATE_CACHE=cache quietly venv/bin/laminate train --model model --device cpu --data "$root/README.md" --seq 8 \
    --steps 2 --eval-split 0.1 --out tuned
  quietly venv/bin/laminate generate --model tuned/model --device cpu --prompt the --tokens 3
  quietly venv/bin/laminate plot tuned
  use pip-gcc g++ on_cpu "-DCMAKE_PREFIX_PATH=$(venv/bin/laminate --prefix)"
}

# Each header compiles alone, and all together define nothing twice. Those for cuDNN are built as a unit anyway.
headers() {
  local flags all declared='-DLAMINATE_COMPILED -DLAMINATE_COMPILED_CUDA' # the -inl files take their own turns
  flags="-std=c++20 -I'$root/include' -isystem /usr/include/eigen3 -DOMPI_SKIP_MPICXX $(mpicxx --showme:compile)"
  all=$(cd "$root/include" && find laminate -type f ! -path '*cudnn*' | sort)
  grep -rhE '^#include <[a-z_]+>' "$root/include" | sort -u >standard.hpp
  quietly "$clang" -std=c++20 -pthread -fpch-instantiate-templates -x c++-header standard.hpp -o standard.pch
  # shellcheck disable=SC2086  # a list of headers
  python3 "$root/tests/package/chains.py" "$root/include" $all | sed 's/ / -include /g' | while read -r compiler chain; do
    case $compiler in
      nvcc) echo "nvcc $flags $declared -arch=sm_90a -ptx -o /dev/null -x cu $chain /dev/null" ;;
      clang) echo "$clang $flags $declared -pthread -include-pch standard.pch -fsyntax-only -x c++ $chain /dev/null" ;;
    esac
  done | xargs --delimiter='\n' --max-args=1 --max-procs="$jobs" bash -c 'eval "quietly $0"'
  for header in $all; do echo "#include <$header>"; done >all.cu
  eval "quietly nvcc $flags -DEIGEN_NO_CUDA -arch=compute_80 -c all.cu"
  # A program for the GPU alone needs no Eigen.
  quietly nvcc -std=c++20 -I"$root/include" -E -x cu "$root/include/laminate/laminate.hpp" -o without_eigen.ii
  local strong
  strong=$(nm --demangle --defined-only --extern-only all.o | grep ' [TDBR] ' || true)
  [[ -z $strong ]] || { echo "these are not inline: $strong" && return 1; }
  echo "$(wc -w <<<"$all") headers compile alone"
}

# Our own build is the one for sm_90a.
gpus() {
  printf '%s\n' 'compute_80,code=[sm_80,sm_86,sm_89]' 'compute_100,code=[sm_100,sm_120]' |
    xargs --max-procs="$jobs" -I CODE bash -c 'quietly "$@"' _ nvcc -std=c++20 -I"$root/include" -Werror=all-warnings \
      -gencode=arch=CODE -fatbin -o /dev/null "$root/tests/package/every_kernel.cu"
  echo "every kernel compiles for sm_80, sm_86, sm_89, sm_100 and sm_120"
}

(($# > 0)) || set -- downstream pip headers gpus
for part in "$@"; do
  case $part in
    downstream | pip | headers | gpus) "$part" ;;
    *) echo "there is no part named $part" >&2 && exit 2 ;;
  esac
done
