"""The baseline of the gated delta rule: the chunked kernels of flash-linear-attention, from the package fla-core."""

import re

import torch
import torch.nn.functional as F

from benchmarks.common.timing import report_graph


def measure(case: str, variant: str) -> None:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    batch, length, key_heads, value_heads, size = map(int, re.findall(r"\d+", case))
    torch.set_default_device("cuda")
    q, k, v, dy = (
        torch.randn(batch, length, heads, size, dtype=torch.bfloat16, requires_grad=True)
        for heads in (key_heads, key_heads, value_heads, value_heads)
    )
    b, a = torch.randn(2, batch, length, value_heads)
    beta = b.sigmoid().bfloat16().requires_grad_()
    g = (-torch.empty(value_heads).uniform_(0.01, 16) * F.softplus(a + 1)).requires_grad_()

    def step() -> None:
        y = chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]
        if case.endswith("/both"):
            torch.autograd.grad(y, [q, k, v, g, beta], dy)

    step()  # Triton tunes its kernels, which a graph cannot capture
    report_graph(step, case, variant)
