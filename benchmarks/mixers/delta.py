"""The baselines of the gated delta rule: transformers' own chunked form, and the kernels of flash-linear-attention."""

import inspect
import re

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common.timing import report_graph


def in_transformers(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    own = inspect.unwrap(torch_chunk_gated_delta_rule)  # its wrapper would prefer fla-core
    q, k = (heads.repeat_interleave(v.shape[2] // k.shape[2], 2) for heads in (q, k))
    y: Tensor = own(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]
    return y


def in_triton(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    y: Tensor = chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]
    return y


def measure(case: str, variant: str) -> None:
    rule = in_triton if variant == "triton" else in_transformers
    batch, length, key_heads, value_heads, size = map(int, re.findall(r"\d+", case))
    torch.set_default_device("cuda")
    torch.set_float32_matmul_precision("high")
    q, k, v, dy = (
        torch.randn(batch, length, heads, size, dtype=torch.bfloat16, requires_grad=True)
        for heads in (key_heads, key_heads, value_heads, value_heads)
    )
    b, a = torch.randn(2, batch, length, value_heads)
    beta = b.sigmoid().bfloat16().requires_grad_()
    g = (-torch.empty(value_heads).uniform_(0.01, 16) * F.softplus(a + 1)).requires_grad_()

    def step() -> None:
        y = rule(q, k, v, g, beta)
        if case.endswith("/both"):
            torch.autograd.grad(y, [q, k, v, g, beta], dy)

    step()  # Triton tunes its kernels, which a graph cannot capture
    report_graph(step, case, variant)
