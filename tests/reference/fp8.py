"""Writes tests/data/fp8.safetensors: PyTorch's e4m3 rounding, and two small nets' gradients with FP8 operands.

usage: fp8.py OUTPUT
"""

import sys
from itertools import pairwise

import torch
from safetensors.torch import save_file

ROWS, WIDTHS = 150, (16, 144, 32, 4)


def to_e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def rounded(matrix):
    """Each block of 128 x 128 is scaled by the least power of two that brings it within 448."""

    def block_rounded(block):
        scale = 2 ** torch.ceil(torch.log2(block.abs().max() / 448))
        return to_e4m3(block / scale).double() * scale

    return torch.cat([torch.cat(list(map(block_rounded, band.split(128, 1))), 1) for band in matrix.split(128)])


class Linear(torch.autograd.Function):
    """`cast` rounds the operands of all three GEMMs. Activations and their gradients are stored in bf16."""

    @staticmethod
    def forward(ctx, x, weight, cast):
        ctx.x, ctx.weight, ctx.cast = cast(x), cast(weight), cast
        return (ctx.x @ ctx.weight.T).bfloat16().double()

    @staticmethod
    def backward(ctx, dy):
        dy = ctx.cast(dy.bfloat16().double())
        return dy @ ctx.weight, dy.T @ ctx.x, None


class Stored(torch.autograd.Function):
    """A tensor that is kept in bf16, as is its gradient."""

    @staticmethod
    def forward(_, x):
        return x.bfloat16().double()

    @staticmethod
    def backward(_, dy):
        return dy.bfloat16().double()


def gated_block(x, target):
    """An RMS norm, a SwiGLU in FP8, and a head."""
    width, hidden = WIDTHS[:2]
    shapes = {"1.gate_proj": (hidden, width), "1.up_proj": (hidden, width), "1.down_proj": (width, hidden)}
    weights = {name: torch.randn(shape) / shape[1] ** 0.5 for name, shape in (shapes | {"2": (4, width)}).items()}
    weights["0"] = 0.5 + torch.rand(1, width)
    leaves = {name: weight.bfloat16().double().requires_grad_() for name, weight in weights.items()}
    normed = Stored.apply(torch.nn.functional.rms_norm(x.double(), [width], leaves["0"][0], 1e-5))
    alternating = torch.stack([leaves["1.gate_proj"], leaves["1.up_proj"]], 1).flatten(0, 1)
    both = Linear.apply(normed, alternating, rounded)
    gated = Stored.apply(torch.nn.functional.silu(both[:, ::2]) * both[:, 1::2])
    y = Linear.apply(Linear.apply(gated, leaves["1.down_proj"], rounded), leaves["2"], torch.clone)
    torch.nn.functional.mse_loss(y, target.double()).backward()
    starts = {f"block/start/{name}.weight": leaf.detach().bfloat16() for name, leaf in leaves.items()}
    return starts | {f"block/{name}.weight": leaf.grad.float() for name, leaf in leaves.items()}


def main(output):
    torch.manual_seed(0)
    # Every bf16 from below half of the least subnormal to beyond the largest value, ties among them.
    values = torch.arange(115 << 7, 137 << 7, dtype=torch.int16).view(torch.bfloat16)
    tensors = {"values": values, "codes": to_e4m3(values.float()).view(torch.uint8).bfloat16()}
    tensors["decoded"] = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).bfloat16()

    x, target = torch.randn(ROWS, WIDTHS[0]).bfloat16(), torch.randn(ROWS, WIDTHS[-1]).bfloat16()
    x[128:] *= 3
    weights = [(torch.randn(out, width) / width**0.5).bfloat16() for width, out in pairwise(WIDTHS)]
    leaves = [weight.double().requires_grad_() for weight in weights]
    y = x.double()
    for weight in leaves:
        y = Linear.apply(y, weight, torch.clone if weight is leaves[-1] else rounded)
    torch.nn.functional.mse_loss(y, target.double()).backward()
    tensors |= {"x": x, "target": target}
    for index, (weight, leaf) in enumerate(zip(weights, leaves, strict=True)):
        tensors |= {f"start/{index}.weight": weight, f"{index}.weight": leaf.grad.float()}
    save_file(tensors | gated_block(x, target), output)


if __name__ == "__main__":
    main(sys.argv[1])
