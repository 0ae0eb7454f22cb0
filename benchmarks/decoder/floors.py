"""What a decoder's step cannot beat: its matrix products through cuBLAS, and the card's memory traffic.

A case is PRESET/TOKENS, such as 7b/1024. The variants:
  products  forward, input gradient, weight gradient and, for clipping, the factors' Gram matrices
  memory    a copy with 4 GiB of traffic, beside the bytes that AdamW moves in bf16
  host      1 GiB each way at once, between the card and pinned memory
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.common.models import PRESETS
from benchmarks.common.timing import graphed, main, report

CASES = rf"({'|'.join(PRESETS)})/[1-9]\d*"
MOST_GRAM_TOKENS = 2048


def weight_shapes(preset: str) -> list[tuple[int, int]]:
    layers, width, heads, kv_heads, hidden, vocabulary, _ = PRESETS[preset]
    block = [(width + 2 * kv_heads * width // heads, width), (width, width), (2 * hidden, width), (width, hidden)]
    return [*block * layers, (vocabulary, width)]


def products(case: str) -> None:
    """Each product runs on a different layer's weights, so that nothing stays in the L2 cache."""
    preset, tokens = case.split("/")
    weights = [torch.randn(shape) * 0.02 for shape in weight_shapes(preset)]
    rows = {width: torch.randn(int(tokens), width) for width in {width for w in weights for width in w.shape}}
    parts: dict[str, Callable[[Tensor], object]] = {
        "forward": lambda w: rows[w.shape[1]] @ w.T,
        "input_gradient": lambda w: rows[w.shape[0]] @ w,
        "weight_gradient": lambda w: rows[w.shape[0]].T @ rows[w.shape[1]],
    }
    if int(tokens) <= MOST_GRAM_TOKENS:
        parts["gram_matrices"] = lambda w: [rows[width] @ rows[width].T for width in w.shape]

    def on_every_weight(product: Callable[[Tensor], object]) -> None:
        for weight in weights:
            product(weight)

    for part, product in parts.items():
        report(graphed(partial(on_every_weight, product)), case=case, variant="products", part=part)


def memory(case: str) -> None:
    source, target = torch.randn(2, 2**30)
    count = sum(rows * cols for rows, cols in weight_shapes(case.split("/", maxsplit=1)[0]))
    report(lambda: target.copy_(source), case=case, variant="memory", update_bytes=12 * count)


def host(case: str) -> None:
    source, target = torch.randn(2, 2**29)
    pinned = torch.empty(2, 2**29, device="cpu", pin_memory=True)
    side = torch.cuda.Stream()

    def exchange() -> None:
        with torch.cuda.stream(side):
            pinned[0].copy_(source, non_blocking=True)
        target.copy_(pinned[1], non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)

    report(exchange, case=case, variant="host")


VARIANTS = {"products": products, "memory": memory, "host": host}


def measure(case: str, variant: str) -> None:
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    VARIANTS[variant](case)


if __name__ == "__main__":
    main(__doc__, CASES, list(VARIANTS), measure)
