#!/usr/bin/env python3
"""Runs our benchmarks and their PyTorch baselines, and prints the Markdown table of docs/performance.md.

The ratio is the baseline's time over ours, so above 1 Laminate is faster. GB is 10^9 bytes at the peak.
The exit status is 1 if a row lacks either side's result.
"""

import argparse
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}


class Row(NamedTuple):
    case: str
    variants: tuple[str, ...]  # of the baseline, with the one that has been fastest first

    @property
    def scenario(self) -> str:
        return self.case.partition("/")[0]

    @property
    def baseline_case(self) -> str:
        return self.case.replace("/portable/", "/cuda/")


ROWS = [
    Row("linear_stack/cuda/fp32/fused", ("compiled", "hooks", "fused", "default")),
    Row("linear_stack/cuda/bf16/fused", ("compiled", "hooks", "fused", "default")),
    Row("decoder/cuda/7b/1x1024/forward", ("tuned", "transformers")),
    Row("decoder/cuda/7b/1x1024/frozen", ("tuned", "transformers")),
    Row("decoder/cuda/7b/1x1024/ckpt", ("tuned", "transformers")),
    Row("decoder/cuda/7b/1x1024/adamw", ("hooks", "tuned", "transformers")),
    Row("decoder/cuda/7b/1x1024/clip", ("tuned", "transformers")),
    Row("decoder/cuda/7b/1x1024/adamw8", ("flashoptim",)),
    Row("decoder/cuda/7b/1x4096/adamw", ("hooks", "transformers")),
    Row("decoder/cuda/7b/1x4096/fp8", ("torchao",)),
    Row("decoder/cuda/7b/4x2048/offload", ("hooks",)),
    Row("decoder/cuda/1b/4x2048/adamw", ("tuned", "hooks", "transformers")),
    Row("decoder/cuda/1b/4x2048/fp8", ("torchao",)),
    Row("decoder/cuda/1b/4x2048/muon", ("tuned",)),
    Row("decoder/cuda/135m/16x2048/adamw", ("tuned", "hooks", "transformers")),
    Row("decoder/cuda/135m/16x2048/muon", ("tuned",)),
    Row("decoder/cuda/7b/4x2048/lora", ("tuned", "compiled", "liger")),
    Row("decoder/cuda/7b/4x2048/lora_dropout", ("compiled", "liger")),
    Row("decoder/cuda/7b/2x2048/qlora", ("liger", "transformers")),
    Row("decoder/cuda/qwen3-1.7b/8x2048/clip", ("compiled", "liger")),
    Row("decoder/cuda/qwen3.5-2b/4x2048/clip", ("liger", "transformers")),
    Row("decoder/cuda/gemma3-1b/8x2048/clip", ("compiled", "liger")),
    Row("decoder/cuda/qwen3-30b-a3b-4-layers/4x2048/clip", ("compiled", "liger")),
    Row("generate/cuda/7b/1x512/token", ("compiled", "eager")),
    Row("decoder/portable/7b/1x1024/adamw", ("transformers",)),
    Row("decoder/portable/135m/16x2048/adamw", ("transformers",)),
    Row("decoder/cpu/135m/1x256/adamw", ("eager", "transformers")),
    *(
        Row(f"networks/cuda/{net}", ("reduce-overhead", "max-autotune", "default", "eager"))
        for net in ("bert/32x512", "vit/128", "resnet/256")
    ),
    Row("attention/cuda/1x1024x32:8x128/both", ("cudnn", "flash")),
    Row("attention/cuda/2x4096x32:8x128/both", ("cudnn", "flash")),
    Row("attention/cuda/1x16384x32:8x128/both", ("cudnn", "flash")),
    Row("attention/cuda/16x2048x9:3x64/both", ("cudnn", "flash")),
    Row("attention/cuda/1x1024x32:8x96/both", ("cudnn", "flash")),
    Row("attention/cuda/2x4096x8:2x256/both", ("cudnn", "flash")),
    Row("attention/cuda/32x512x12:12x64-encoder/both", ("cudnn", "flash")),
    *(
        Row(f"small_nets/cuda/{case}", ("graphed", "eager"))
        for case in ("32-64x2/16384", "32-64x2/262144", "64-64x5/262144", "128-128x5/262144", "grid/262144")
    ),
    Row("capture/cuda/4x8x16", ("graphed", "compiled", "eager")),
    Row("capture/cuda/32x128x64", ("graphed", "compiled", "eager")),
    *(
        Row(f"mixers/cuda/{mixer}/{shape}/both", ("triton",))
        for mixer in ("rglru", "samu")
        for shape in ("4x2048x2048", "1x8192x2560", "1x32768x1024", "1x32768x2048")
    ),
    Row("mixers/cuda/delta/1x8192x16:32x128/both", ("transformers", "triton")),
    *(Row(f"paged_experts/cuda/{scale}", ("compiled", "eager")) for scale in ("xs", "s", "m", "full")),
]


class Result(NamedTuple):
    case: str
    variant: str = ""
    ms: float = 0
    peak_bytes: float | None = None
    error: str = ""


def read_ours(path: Path) -> list[Result]:
    """A file that --benchmark_out wrote."""
    results = []
    for run in json.loads(path.read_text())["benchmarks"]:
        case = re.sub(r"(/(manual_time|[a-z_]+:[\d.]+))+$", "", run["name"])
        if run.get("error_occurred"):
            results.append(Result(case, error=run["error_message"]))
        elif run["run_type"] != "aggregate":
            results.append(Result(case, "", run["real_time"] * MS_PER_UNIT[run["time_unit"]], run["peak_bytes"]))
    return results


def read_baselines(path: Path) -> list[Result]:
    """The lines of JSON that the baselines print."""
    rows = [json.loads(line) for line in path.read_text().splitlines() if line.startswith("{")]
    return [
        Result(row["case"], row["variant"], error=row["error"])
        if "error" in row
        else Result(row["case"], row["variant"], row["ms"], row.get("peak_bytes"))
        for row in rows
    ]


def by_scenario(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.scenario, []).append(row)
    return groups


def run_ours(rows: Iterable[Row], programs: Path, out: Path) -> list[Path]:
    files = []
    for scenario, own in by_scenario(rows).items():
        program = programs.resolve() / scenario
        if not program.is_file():
            sys.exit(f"compare.py: {program} does not exist; build it, or name its folder with --benchmarks")
        file = out / f"{scenario}.json"
        pattern = f"^({'|'.join(row.case for row in own)})/"
        command = [str(program), f"--benchmark_filter={pattern}", f"--benchmark_out={file}"]
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0 or not file.stat().st_size:
            sys.exit(f"compare.py: {program} failed, or has none of these cases")
        files.append(file)
    return files


def run_baselines(rows: Iterable[Row], out: Path, *, all_variants: bool) -> list[Path]:
    files = []
    for scenario, own in by_scenario(rows).items():
        runs = dict.fromkeys(
            f"{row.baseline_case}={variant}" for row in own for variant in row.variants[: None if all_variants else 1]
        )
        print("PyTorch:", *runs, file=sys.stderr, flush=True)
        files.append(out / f"{scenario}.baselines.jsonl")
        with files[-1].open("w") as file:
            # A case that fails says why on standard error, and its row shows it.
            command = [sys.executable, "-m", f"benchmarks.{scenario}.baseline", *runs]
            subprocess.run(command, cwd=HERE.parent, stdout=file, check=False)
    return files


def summary(results: Iterable[Result], case: str, variant: str = "") -> Result:
    """The median of a case's runs, or why there is none."""
    runs = [result for result in results if (result.case, result.variant) == (case, variant)]
    good = [run for run in runs if not run.error]
    if not good:
        return runs[0] if runs else Result(case, variant, error="no result")
    return good[0]._replace(ms=statistics.median(run.ms for run in good))


def cells(result: Result) -> list[str]:
    if result.error:
        return [result.error.replace("|", "/"), ""]
    digits = 3 if result.ms < 3 else 2 if result.ms < 30 else 1
    return [f"{result.ms:.{digits}f}", "" if result.peak_bytes is None else f"{result.peak_bytes / 1e9:.2f}"]


def print_table(rows: Iterable[Row], ours: Sequence[Result], baselines: Sequence[Result]) -> bool:
    """Sets each row against its fastest baseline. Returns whether all have both sides."""
    print("| Case | Laminate ms | GB | PyTorch ms | GB | Ratio | PyTorch variant |")
    print("|---|--:|--:|--:|--:|--:|---|")
    complete = True
    for row in rows:
        own = summary(ours, row.case)
        tried = [summary(baselines, row.baseline_case, variant) for variant in row.variants]
        best = min(tried, key=lambda result: (bool(result.error), result.ms))
        both = not own.error and not best.error
        complete &= both
        ratio = f"{best.ms / own.ms:.2f}" if both else ""
        print("|", " | ".join([f"`{row.case}`", *cells(own), *cells(best), ratio, best.variant]), "|")
    return complete


def read_all(paths: Iterable[Path], read: Callable[[Path], list[Result]]) -> list[Result]:
    def checked(path: Path) -> list[Result]:
        try:
            return read(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"compare.py: {path} does not hold this side's results: {type(error).__name__}: {error}")

    return [result for path in paths for result in checked(path)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", metavar="REGEX", help="only the cases that match")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the results of what is run here")
    side = parser.add_mutually_exclusive_group()
    programs = HERE.parent / "build" / "benchmarks"
    side.add_argument("--benchmarks", type=Path, default=programs, metavar="FOLDER", help="our built programs")
    side.add_argument("--ours", type=Path, nargs="+", metavar="FILE", help="reuse these --benchmark_out files")
    side = parser.add_mutually_exclusive_group()
    side.add_argument("--all-variants", action="store_true", help="run every baseline, not just the fastest known")
    side.add_argument("--baselines", type=Path, nargs="+", metavar="FILE", help="reuse these baselines' outputs")
    args = parser.parse_args()
    try:
        rows = [row for row in ROWS if re.search(args.filter, row.case)]
    except re.error as error:
        parser.error(f"--filter {args.filter} is not a regular expression: {error}")
    if not rows:
        parser.error(f"--filter {args.filter} matches none of: {', '.join(row.case for row in ROWS)}")
    if not args.baselines and importlib.util.find_spec("torch") is None:
        parser.error(f"{sys.executable} has no PyTorch; run this with a Python that has, or give --baselines")

    with tempfile.TemporaryDirectory() as scratch:
        out = args.save or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        ours = read_all(args.ours or run_ours(rows, args.benchmarks, out), read_ours)
        theirs = read_all(args.baselines or run_baselines(rows, out, all_variants=args.all_variants), read_baselines)
    return 0 if print_table(rows, ours, theirs) else 1


if __name__ == "__main__":
    sys.exit(main())
