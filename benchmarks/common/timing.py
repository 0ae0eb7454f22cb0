"""One protocol for every PyTorch baseline: a process for each case, warm-up, the median time, the peak memory."""

import argparse
import json
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence

import torch

Step = Callable[[], object]


def time_ms(step: Step, device: str) -> float:
    """Device time on a GPU, and wall time on the CPU."""
    if device == "cpu":
        began = time.perf_counter()
        step()
        return (time.perf_counter() - began) * 1e3
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    begin.record()
    step()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end))


def report(step: Step, *, device: str = "cuda", runs: int = 10, **labels: object) -> None:
    """Times `step`, and prints one line of JSON with `labels`, the median time and, on a GPU, the peak memory."""
    for _ in range(3):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    times = [time_ms(step, device) for _ in range(runs)]
    row: dict[str, object] = {"ms": statistics.median(times), "min_ms": min(times), "torch": torch.__version__}
    if device == "cuda":
        row |= {"peak_bytes": torch.cuda.max_memory_allocated(), "device": torch.cuda.get_device_name()}
    else:
        row |= {"device": "cpu", "threads": torch.get_num_threads()}
    print(json.dumps(row | labels), flush=True)


def graphed(step: Step) -> Step:
    """`step` as a CUDA graph's replay, which keeps Python's launch cost out of the figure."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Step = graph.replay
    return replay


def report_graph(step: Step, case: str, variant: str) -> None:
    """Reports the replays of `step`."""
    torch.cuda.reset_peak_memory_stats()  # forgets the scratch that torch.compile has tuned with
    replay = graphed(step)
    # A graph's tensors count as freed once it is captured, so its peak is the one seen up to then.
    report(replay, runs=20, case=case, variant=variant, peak_bytes=torch.cuda.max_memory_allocated())


def report_small_step(loss: Callable[[], torch.Tensor], rule: torch.optim.Optimizer, case: str, variant: str) -> None:
    """Reports a training step: as it is if `variant` is eager, and otherwise compiled, and perhaps graphed too."""
    compiled = loss if variant == "eager" else torch.compile(loss)

    def step() -> None:
        rule.zero_grad()
        torch.autograd.backward(compiled())
        rule.step()

    if variant == "graphed":
        report_graph(step, case, variant)
    else:
        report(step, runs=50, case=case, variant=variant)


def update_during_backward(parameters: Iterable[torch.Tensor], lr: float) -> None:
    """Gives each parameter its own fused AdamW, stepped as soon as its gradient exists."""
    for parameter in parameters:
        optimizer = torch.optim.AdamW([parameter], lr=lr, fused=True)

        def hook(_: torch.Tensor, optimizer: torch.optim.Optimizer = optimizer) -> None:
            optimizer.step()
            optimizer.zero_grad()

        parameter.register_post_accumulate_grad_hook(hook)


def isolated(measure: Callable[..., None], *args: object) -> bool:
    """Runs `measure` in its own process, so that no earlier case's memory counts. Returns whether it succeeded."""
    process = multiprocessing.get_context("fork").Process(target=measure, args=args)
    process.start()
    process.join()
    return process.exitcode == 0


def main(description: str | None, cases: str, variants: Sequence[str], measure: Callable[[str, str], None]) -> None:
    """Calls `measure(case, variant)` for each CASE=VARIANT on the command line. `cases` is a regular expression."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="CASE=VARIANT")
    runs = [run.partition("=")[::2] for run in parser.parse_args().runs]
    for case, variant in runs:
        if not re.fullmatch(cases, case):
            parser.error(f"the case {case} does not match {cases}")
        if variant not in variants:
            parser.error(f"the variant of {case} is '{variant}', but must be one of {', '.join(variants)}")
    failed = False
    for case, variant in runs:
        if not isolated(measure, case, variant):
            failed = True
            print(json.dumps({"case": case, "variant": variant, "error": "failed"}), flush=True)
    sys.exit(int(failed))
