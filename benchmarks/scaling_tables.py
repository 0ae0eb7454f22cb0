#!/usr/bin/env python3
"""Prints the two tables of docs/scaling.md, from `laminate plan`. It needs a build with CUDA, but no GPU."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

MODES = {
    "AdamW": ["--clip=0"],
    "With clipping": ["--clip=1"],
    "AdamW with 8-bit moments": ["--clip=0", "--moments=8bit"],
    "Every block recomputes": ["--clip=0", "--recompute={blocks}"],
    "And all moments are offloaded": ["--clip=0", "--recompute={blocks}", "--offload=1"],
    "The same, clipped by a second backward": ["--clip=1", "--recompute={blocks}", "--offload=1", "--memory-limit=1"],
    "Each of 8 ranks, with clipping": ["--clip=1", "--ranks=8"],
    "The same, with 4 micro-batches": ["--clip=1", "--ranks=8", "--accumulate=4"],
    "The same, with whole sums": ["--clip=1", "--ranks=8", "--accumulate=4", "--sum-gradients=whole"],
    "Each of 64 ranks, with clipping": ["--clip=1", "--ranks=64"],
}
BLOCKS = {"135m": 30, "1b": 16, "7b": 32}

# The model's assumptions. A ring moves (ranks - 1) / ranks of the bytes through each GPU, in ranks - 1 hops.
FLOPS = 550e12
BYTES_PER_PARAMETER = 4 + 2  # an fp32 gradient out, and a bf16 weight back
ONE_MACHINE, WITHIN, BETWEEN = 8, (360e9, 1e-6), (50e9, 3e-6)  # bytes a second for each GPU, and seconds a hop


def plan(program: Path, model: str, options: list[str]) -> dict[str, Any]:
    shape = ["--device=cuda", "--dtype=bf16", "--batch=4", "--seq=2048", f"--model={model}"]
    words = [option.format(blocks=BLOCKS[model]) for option in options]
    roomy = [] if any("--memory-limit" in word for word in words) else ["--memory-limit=10TB"]
    done = subprocess.run([program, "plan", "--json", *shape, *words, *roomy], capture_output=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr.decode())
    return dict(json.loads(done.stdout))


def memory(own: dict[str, Any]) -> str:
    host = f" + {own['host_bytes'] / 1e9:.1f}" if own["host_bytes"] else ""
    return f"{own['peak_bytes'] / 1e9:.1f}{host}"


def communication_ms(own: dict[str, Any], ranks: int) -> float:
    bandwidth, hop = WITHIN if ranks <= ONE_MACHINE else BETWEEN
    collectives = own["collectives"]
    seconds = (
        own["parameters"] * BYTES_PER_PARAMETER * (ranks - 1) / ranks / bandwidth + collectives * (ranks - 1) * hop
    )
    return float(1e3 * seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="such as build/examples/laminate")
    program = parser.parse_args().program.resolve()
    print("| Mode |", " | ".join(f"`{model}`" for model in BLOCKS), "|\n|---|--:|--:|--:|")
    for mode, options in MODES.items():
        print(f"| {mode} |", " | ".join(memory(plan(program, model, options)) for model in BLOCKS), "|")
    counts = (8, 16, 64, 128, 512)
    print("\n| Model | Compute, ms |", " | ".join(f"{ranks} GPUs" for ranks in counts), "|\n|---|" + "--:|" * 6)
    for model in BLOCKS:
        plans = [plan(program, model, ["--clip=0", f"--ranks={ranks}"]) for ranks in counts]
        times = " | ".join(f"{communication_ms(own, own['ranks']):.0f}" for own in plans)
        print(f"| `{model}` | {plans[0]['product_flops'] / FLOPS * 1e3:.0f} | {times} |")


if __name__ == "__main__":
    main()
