"""PyTorch baselines for the mixers benchmark: the recurrent mixers by themselves, in bf16 with fp32 parameters.

The cases are mixers/cuda/MIXER/BATCHxLENGTHxWIDTH/PART, where PART is forward or both. For `delta`, WIDTH is
KEY_HEADS:VALUE_HEADSxSIZE. Each variant is replayed as a CUDA graph:
  triton        Triton scans with compiled pointwise work. For `delta` it is the package fla-core, whose backward pass
                on Hopper needs Triton 3.7.1 or later
  transformers  its own chunked form, with TF32 GEMMs (`delta` only)
"""

import math
import re

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.autograd.function import FunctionCtx

from benchmarks.common.timing import main, report_graph
from benchmarks.mixers import definitions, delta
from benchmarks.mixers.definitions import Parameters
from benchmarks.mixers.kernels import chain, rglru_kernel, samu_kernel

CASES = r"mixers/cuda/((rglru|samu)/\d+x\d+|delta/\d+x\d+x\d+:\d+)x\d+/(forward|both)"
BLOCKS = 16
CHUNK, TILE, STAGES = 64, 128, 6  # a warp's steps and channels, and its loads in flight; from a sweep on an H100

compiled = torch.compile(dynamic=False, fullgraph=True)


def scan(kernel: triton.JITFunction, x: Tensor, *tensors: Tensor | None, reverse: bool, **constants: int) -> Tensor:
    """Runs the three launches. In reverse, the result is each chunk's gradient of the kernel's `fixed`."""
    if x.numel() >= 2**30:
        raise ValueError(f"the Triton scans have 32-bit offsets, which {x.numel()} elements would overflow")
    parts = 4 if kernel is samu_kernel else 2
    batch, length, width = x.shape
    channels, chunks = width * 2 // parts, triton.cdiv(length, CHUNK)
    sums, maps = (x.new_empty(batch * chunks, n, channels, dtype=torch.float32) for n in (3, parts))
    constants |= {"C": channels, "TILE": TILE, "STAGES": STAGES, "REVERSE": int(reverse), "num_warps": 1}
    launch = kernel[triton.cdiv(channels, TILE), chunks, batch]
    launch(x, *tensors, sums, maps, length, CHUNK, SUMMARY=True, **constants)
    chain[triton.cdiv(channels, 8), batch](maps, chunks, channels, parts)
    launch(x, *tensors, sums, maps, length, CHUNK, SUMMARY=False, **constants)
    return sums


def blocks(tensor: Tensor, count: int = BLOCKS) -> Tensor:
    """[batch, length, width] as `count` strided matrices. A multiple of BLOCKS also deals the tokens out."""
    return tensor.view(-1, count, tensor.shape[2] // BLOCKS).transpose(0, 1)


class RgLru(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, weights: Tensor, fixed: Tensor, keep: Tensor) -> Tensor:
        weights, y, logits = weights.to(x.dtype), torch.empty_like(x), x.new_empty(*x.shape[:2], 2 * x.shape[2])
        torch.bmm(blocks(x), weights, out=blocks(logits))
        scan(rglru_kernel, x, logits, fixed, keep, y, None, None, None, reverse=False, W=weights.shape[1])
        ctx.save_for_backward(x, weights, logits, fixed, keep, y)
        return y

    @staticmethod
    def backward(ctx: FunctionCtx, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, logits, *rest = ctx.saved_tensors
        dx, dlogits, split = torch.empty_like(x), torch.empty_like(logits), BLOCKS * math.gcd(x[..., 0].numel(), 8)
        dfixed = scan(rglru_kernel, x, logits, *rest, dy, dx, dlogits, reverse=True, W=weights.shape[1]).sum(0)
        blocks(dx).baddbmm_(blocks(dlogits), weights.mT)
        dweights = torch.bmm(blocks(x, split).mT, blocks(dlogits, split), out_dtype=torch.float32)
        return dx, dweights.view(-1, *weights.shape).sum(0), dfixed, None


@compiled
def controller(x: Tensor, n: Tensor, s: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
    p, r = (torch.tanh((x * n[k, :-1]).sum(-1) + n[k, -1]) for k in range(2))
    delta, eta = s[0] * p, s[1] * r / (1 + r * r)
    return p, r, torch.stack([eta.exp(), keep * delta.cos(), keep * delta.sin()], -1)


@compiled
def controller_backward(
    x: Tensor, n: Tensor, s: Tensor, p: Tensor, r: Tensor, dcontrols: Tensor, dx: Tensor
) -> tuple[Tensor, ...]:
    ddelta, deta = dcontrols.sum(2).unbind(-1)
    kp, kr = (ddelta * s[0] * (1 - p * p))[..., None], (deta * s[1] * ((1 - r * r) / (1 + r * r)) ** 2)[..., None]
    dx.copy_(dx + kp * n[0, :-1] + kr * n[1, :-1])
    dn = torch.stack([torch.cat([(k * x).sum((0, 1)), k.sum((0, 1))]) for k in (kp, kr)])
    return dn, torch.stack([(ddelta * p).sum(), (deta * r / (1 + r * r)).sum()])


class Samu(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, n: Tensor, s: Tensor, fixed: Tensor, keep: Tensor) -> Tensor:
        p, r, controls = controller(x.detach(), n.detach(), s.detach(), keep)
        z, y = torch.empty_like(x), torch.empty_like(x)
        scan(samu_kernel, x, controls, fixed, z, y, None, None, None, reverse=False)
        ctx.save_for_backward(x, n, s, p, r, controls, fixed, z)
        return y

    @staticmethod
    def backward(ctx: FunctionCtx, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, n, s, p, r, *rest = (tensor.detach() for tensor in ctx.saved_tensors)
        dx, dcontrols = torch.empty_like(x), p.new_empty(*p.shape, triton.cdiv(x.shape[2] // 2, TILE), 2)
        dfixed = scan(samu_kernel, x, *rest, None, dy, dx, dcontrols, reverse=True).sum(0)
        return dx, *controller_backward(x, n, s, p, r, dcontrols, dx), dfixed, None


def kept(resets: Tensor) -> Tensor:
    return (~resets & (torch.arange(resets.shape[1], device=resets.device) > 0)).float()


@compiled
def rglru_inputs(parameters: Parameters, resets: Tensor) -> tuple[Tensor, ...]:
    biases = [parameters[f"{gate}.b"].flatten() for gate in ("input_gate", "a_gate")]
    weights = torch.cat([parameters["input_gate.w"], parameters["a_gate.w"]], 2)
    return weights, torch.stack([*biases, -8 * F.softplus(parameters["a_param"])]), kept(resets)


@compiled
def samu_inputs(parameters: Parameters, resets: Tensor) -> tuple[Tensor, ...]:
    nu = parameters["nu_log"].exp()
    n = F.normalize(torch.stack([parameters["phase_direction"], parameters["radial_direction"]]), dim=1)
    s = torch.stack([parameters["phase_amplitude"], parameters["radial_amplitude"]]).tanh() / math.sqrt(len(nu))
    fixed = torch.stack([nu, parameters["theta_log"].exp(), (-torch.expm1(-2 * nu)).sqrt() + 1e-8])
    return n, s, fixed, kept(resets)


MIXERS = {
    "rglru": (RgLru.apply, rglru_inputs, definitions.rglru_parameters, definitions.rglru),
    "samu": (Samu.apply, samu_inputs, definitions.samu_parameters, definitions.samu),
}


def measure(case: str, variant: str) -> None:
    if "/delta/" in case:
        delta.measure(case, variant)
        return
    if variant != "triton":
        raise SystemExit(f"{case} has only the variant triton")
    mixer, inputs, fresh_parameters, definition = MIXERS[case.split("/")[2]]
    shape = tuple(map(int, re.findall(r"\d+", case)))
    torch.manual_seed(75031)
    x, dy = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    parameters = {name: value.cuda().requires_grad_() for name, value in fresh_parameters(shape[2]).items()}
    resets = x.requires_grad_().new_zeros(shape[:2], dtype=torch.bool)

    def step() -> Tensor:
        y = mixer(x, *inputs(parameters, resets))
        if case.endswith("/both"):
            torch.autograd.grad(y, [x, *parameters.values()], dy)
        return y.detach()

    with torch.no_grad():
        exact = definition(x[:, : 3 * CHUNK].float(), parameters, resets[:, : 3 * CHUNK])
    if not (error := (step()[:, : 3 * CHUNK] - exact).norm() / exact.norm()) < 2e-2:
        raise ValueError(f"{case}: y differs from the definition's by {error} of its norm")
    report_graph(step, case, variant)


if __name__ == "__main__":
    main(__doc__, CASES, ["triton", "transformers"], measure)
