#!/usr/bin/env python3
"""Plants faults in a copy of the tuned kernels, and fails unless the GPU tests catch each. It needs an H100.

usage: plant.py [CMAKE_OPTION...]      With --check, it only checks that each fault's place still exists.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# By file in cuda/ and the tests that must notice: each fault's name, the right code, and the code with FAULT in it.
# A "swapped" fault exchanges two tiles, a "tail" one drops the end of a loop, and a "stale" one reads an old stage.
FAULTS = {
    ("gemm/sm90_kernel.cuh", "*Gemms.*/Hopper"): [
        ("swapped", "problem_.b_first(coord), from", "problem_.b_first(coord) ^ (FAULT && coord.col / 256 == 9 ? 128 : 0), from"),
        ("tail", "step < k_steps_per_box; ++step) {", "step < k_steps_per_box; ++step) {\nif (FAULT && k_tile > 9 && step == 3) continue;"),
        ("stale", "b{stage + a_boxes", "b{(FAULT && k_tile == 7 ? ring_ + previous * stage_bytes : stage) + a_boxes"),
    ],
    ("gemm/sm90_shared_epilogue.cuh", "*Gemms.*/Hopper"): [
        ("swapped", "col_ = coord.col +", "col_ = (FAULT && coord.row == 1280 && coord.col < 256 ? coord.col ^ 128 : coord.col) +"),
        ("tail", "end_row_ = end_row;", "end_row_ = end_row - (FAULT && end_row > 1000);"),
        ("stale", "fetched_[i] = epilogue_.fetch(at);", "fetched_[i] = FAULT && interior_ && subtile == 2 ? fetched_[i] : epilogue_.fetch(at);"),
    ],
    ("gemm/sm90_tma_epilogue.cuh", "*FusedUpdate.*/Hopper"): [
        ("swapped", "tma_store(setup_.maps[p], at.row, at.col,", "tma_store(setup_.maps[p], at.row, FAULT && p == 1 && at.row == 1024 && at.col < 128 ? at.col ^ 64 : at.col,"),
        ("tail", "if (setup_.present[p]) tma_store", "if (setup_.present[p] && !(FAULT && at.row > 0 && at.row + box_rows > order_.rows)) tma_store"),
        ("stale", "shared_ + state_.stage * chunk_bytes, chunk", "shared_ + (FAULT && coord_.row == 640 ? 0 : state_.stage) * chunk_bytes, chunk"),
    ],
    ("gemm/sm90_coded_chunk.cuh", "*EightBitMoments.AreRightInsideTheGemm/Hopper"): [
        ("swapped", "held_[half][k], chunk, 4)", "held_[half][k], chunk ^ (FAULT && corner.row == 640), 4)"),
        ("tail", "row < rows && col < plane.cols;", "row < rows - (FAULT && rows > 1000) && col < plane.cols;"),
    ],
    ("gemm/sm90_async_epilogue.cuh", "*Gemms.Plain*/Hopper"): [
        ("swapped", "(first + i, lane));", "(first + i, lane ^ (FAULT && tile.row == 1280)));"),
        ("tail", "min(band_rows, order_.rows - top);", "min(band_rows, order_.rows - top - FAULT);"),
        ("stale", "[&] { full(turn).wait(", "[&] { if (!FAULT || iteration != 4) full(turn).wait("),
    ],
    ("gemm/sm90_fp8.cuh", "*InFp8.*Emulation/Hopper"): [
        ("swapped", "(half == 0 ? tile.scales.x :", "((half == 0) != (FAULT && blockIdx.x == 9) ? tile.scales.x :"),
        ("tail", "if (promotes && index > 0) promote", "if (promotes && index > 0 && !(FAULT && index == 32)) promote"),
        ("stale", "block) + k_tile);", "block) + k_tile - (FAULT && k_tile == 5));"),
    ],
    ("gemm/sm90_tiles.cuh", "*GramMatrices*/Hopper"): [
        ("swapped", "col * Tile::cols, tile / triangle_}", "(FAULT && row == 0 && col == 2 ? 1 : col) * Tile::cols, tile / triangle_}"),
    ],
    ("gemm/sm90_grouped.cuh", "*Routing*/Hopper"): [
        ("swapped", "col, group_of(tile_row * group_tile)}", "col, group_of(FAULT && tile_row == 9 ? 0 : tile_row * group_tile)}"),
        ("tail", "{ceil_div(size, box_cols<bf16>),", "{ceil_div(size, box_cols<bf16>) - (FAULT && size > 1000),"),
    ],
    ("attention/sm90_forward.cuh", "*FlashAttention.IsRight*/Hopper"): [
        ("swapped", "tiles.first - step * key_rows", "tiles.first - (FAULT && operand == values && top >= 512 && step < 2 ? 1 - step : step) * key_rows"),
        ("tail", "steps = tiles.count;", "steps = tiles.count - (FAULT && top >= 512 && shape.first_key(top) < top - flash_rows);"),
        ("stale", "SharedTile<Major::mn, key_rows>{tile(values, at)}", "SharedTile<Major::mn, key_rows>{tile(values, FAULT && work.steps > 2 ? state : at)}"),
    ],
    ("attention/sm90_backward.cuh", "*FlashAttention.IsRight*/Hopper"): [
        ("swapped", "of.top + dq_tile(warp).x * 64 +", "of.top + dq_tile(FAULT && of.top == 256 ? warp ^ 4 : warp).x * 64 +"),
        ("tail", "write(dv, 1,", "write(dv, FAULT && work.top > 0 ? 0 : 1,"),
        ("stale", "statistics_in(stage) + step_rows", "statistics_in(FAULT && !First ? 0 : stage) + step_rows"),
    ],
    ("attention/sm90_wide_backward.cuh", "*FlashAttention.IsRight*/Hopper"): [
        ("swapped", "tiles.first - step * wide_rows", "tiles.first - (FAULT && top >= 256 && step / 2 == 1 ? step ^ 1 : step) * wide_rows"),
        ("tail", "problem_.sums.add(acc,", "if (!FAULT || work.steps > 1 || work.top == 0) problem_.sums.add(acc,"),
        ("stale", "Words{p_in(at.stage, i)}", "Words{p_in(FAULT ? 0 : at.stage, i)}"),
    ],
    ("attention/portable.cuh", "*FlashAttention.IsRight*/Portable"): [
        ("swapped", "fetch(io.d_out, first_query(step),", "fetch(io.d_out, first_query(FAULT && tiles.count > 3 && step < 2 ? 1 - step : step),"),
        ("tail", "(tiles.count, fetch", "(tiles.count - (FAULT && tiles.count > 4), fetch"),
        ("stale", "Tiles::streamed(stage, 1));", "Tiles::streamed(FAULT && step == 3 ? 0 : stage, 1));"),
    ],
    ("scan/look_back.cuh", "*Mixers*.Wide*"): [
        ("tail", "math::min(share, back),", "math::min(share, back) - (FAULT && quad_lane() == 3 && back > 0),"),
        ("stale", "carry_ = own.exit;", "carry_ = FAULT && tile == 5 ? carry_ : own.exit;"),
    ],
    ("scan/forward.cuh", "*Mixers*.Wide*"): [
        ("swapped", "loader.fetch_inputs(tile.stage, block.first_token(tile.index))", "loader.fetch_inputs(tile.stage, block.first_token(FAULT && tile.index / 2 == 10 ? tile.index ^ 1 : tile.index))"),
    ],
    ("scan/backward.cuh", "*Mixers*.Wide*"): [
        ("stale", "lane.read(problem.checkpoints, checkpoint_of(block, first))", "lane.read(problem.checkpoints, checkpoint_of(block, FAULT && tile.index == 5 ? 0 : first))"),
    ],
    ("scan/sm90_gates.cuh", "*Mixers*.Wide*/Hopper"): [
        ("tail", "row < width && 8 * unit < width;", "row < width - FAULT && 8 * unit < width;"),
    ],
    ("delta/walk.cuh", "*DeltaNetInBf16*/Hopper"): [
        ("swapped", "&pairs[half * chunk / 4]", "&pairs[(half ^ (FAULT && task.top == 128)) * chunk / 4]"),
        ("stale", "step(task(turn), stage(turn), own", "step(task(turn), stage(turn - (FAULT && turn == 3)), own"),
    ],
    ("delta/gradients.cuh", "*DeltaNetInBf16*/Hopper"): [
        ("tail", "index < group_; ++index) add_head", "index < group_ - (FAULT && group_ > 2); ++index) add_head"),
        ("stale", "const Index item = task_.item + index;", "const Index item = task_.item + index - (FAULT && index == 1 && first == 64);"),
    ],
    ("megakernel/row_warp.cuh", "*Megakernel*"): [
        ("tail", "return row(half) < arguments.rows;", "return row(half) < arguments.rows - FAULT;"),
        ("overwritten", "} else if (starts_sums) {", "} else if (starts_sums || FAULT) {"),
    ],
}  # fmt: skip


def replaced(text, old, new, where):
    if text.count(old) != 1:
        sys.exit(f"{where} has {text.count(old)} of {old!r}")
    return text.replace(old, new)


def plant(cuda):
    """Edits the headers in `cuda`, and returns each fault's name and tests. They are numbered from 1."""
    planted = []
    for (file, tests), faults in FAULTS.items():
        text = (cuda / file).read_text()
        for name, right, wrong in faults:
            planted.append((f"{file}, {name}", tests))
            text = replaced(text, right, wrong.replace("FAULT", f"(planted_fault == {len(planted)})"), file)
        (cuda / file).write_text(text)
    queue = cuda / "runtime" / "queue-inl.cuh"
    queue.write_text(replaced(queue.read_text(), "  submit(name,", "  arm_fault();\n  submit(name,", queue.name))
    return planted


def first_failure(program, fault, tests):
    result = subprocess.run(
        [program, f"--gtest_filter={tests}", "--gtest_fail_fast"],
        env=os.environ | {"LAMINATE_FAULT": str(fault), "OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode == 0:
        return None
    failed = re.search(r"\[ +FAILED +\] ([\w/.]+)", result.stdout)
    return failed[1] if failed else "a crash"


def main(tree, options):
    shutil.copytree(ROOT, tree, symlinks=True, ignore=shutil.ignore_patterns(".*", "build*"))
    planted = plant(tree / "include" / "laminate" / "cuda")
    if options == ["--check"]:
        return 0
    off = [f"-DLAMINATE_{part}=OFF" for part in ("BUILD_EXAMPLES", "BUILD_BENCHMARKS", "CUDNN", "MPI", "NCCL")]
    switch = f"-DCMAKE_CUDA_FLAGS=-include {tree / 'tests' / 'faults' / 'switch.cuh'}"
    for command in (
        ["-S", tree, "-B", tree / "build", switch, *off, *options],
        ["--build", tree / "build", "-j", "-t", "cuda_tests"],
    ):
        subprocess.run(["cmake", *command], stdout=subprocess.DEVNULL, check=True)

    program = tree / "build" / "tests" / "cuda_tests"
    with ThreadPoolExecutor(6) as pool:
        clean = pool.map(lambda tests: first_failure(program, 0, tests), {tests for _, tests in planted})
        caught = list(
            pool.map(lambda fault: first_failure(program, fault, planted[fault - 1][1]), range(1, len(planted) + 1))
        )
    for test in filter(None, clean):
        sys.exit(f"{test} fails without a fault")
    for (name, _), test in zip(planted, caught, strict=True):
        print(f"{name}: {test or 'NOT CAUGHT'}")
    return 0 if all(caught) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch) / "tree", sys.argv[1:]))
