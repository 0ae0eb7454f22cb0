#!/usr/bin/env python3
"""Plots the compiled_memory_timeline.json that `linear_stack FOLDER` writes: the two steps side by side."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

TITLES = {"default": "All gradients, then the update", "compiled": "Update inside the gradient's kernel"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timeline", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    timeline = json.loads(args.timeline.read_text())
    longest = max(timeline[key]["t"][-1] for key in TITLES)
    highest = max(timeline[key]["reserved_gb"] for key in TITLES)

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for index, (key, title) in enumerate(TITLES.items(), 1):
        series = timeline[key]
        peak = max(map(sum, zip(*series["gb"], strict=True)))
        axes = figure.add_subplot(1, 2, index, xlabel="ms", ylabel="GB", xlim=(0, longest), ylim=(0, 1.08 * highest))
        axes.set_title(f"{title}\n{series['step_ms']:.1f} ms, {peak:.2f} GB at the peak", fontsize=11)
        colours = ["#4c72b0", "#a6bddb", "#dd8452"]
        axes.stackplot(series["t"], series["gb"], labels=timeline["categories"], colors=colours, step="post")
        axes.axhline(series["reserved_gb"], color="black", linestyle="--", linewidth=0.8, label="reserved")
    figure.axes[-1].legend(loc="lower right", reverse=True)
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
