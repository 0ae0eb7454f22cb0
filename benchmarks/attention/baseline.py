"""PyTorch baselines for the attention benchmark: grouped-query SDPA in bf16, replayed as a graph.

A case is named as ours is, such as attention/cuda/1x1024x32:8x128/both. The variants are cudnn and flash
(FlashAttention-2).
"""

import re

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common.timing import main, report_graph

CASES = r"attention/cuda/\d+x\d+x\d+:\d+x\d+(-encoder)?/(forward|both)"
BACK_ENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def measure(case: str, variant: str) -> None:
    batch, length, heads, kv_heads, head = map(int, re.findall(r"\d+", case))
    q, k, v, dy = (
        torch.randn(batch, length, count, head, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]

    def step() -> None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal="-encoder" not in case, enable_gqa=True)
        if case.endswith("/both"):
            torch.autograd.grad(out, inputs, dy)

    with sdpa_kernel(BACK_ENDS[variant]):
        report_graph(step, case, variant)


if __name__ == "__main__":
    main(__doc__, CASES, list(BACK_ENDS), measure)
