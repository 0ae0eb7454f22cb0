"""Writes examples/capture_explorer/two_blocks.safetensors: five SGD steps of two residual blocks, in float64.

usage: two_blocks.py OUTPUT
"""

import sys

import torch
from safetensors.torch import save_file
from stacks import Residual, named
from torch import nn

WIDTH = 16


def block():
    return Residual(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


def main(output):
    torch.manual_seed(0)
    model = nn.Sequential(block(), block())
    tensors = named("start", model)
    optimizer = torch.optim.SGD(model.double().parameters(), lr=0.05)
    for step in range(5):
        x, target = torch.randn(4, 8, WIDTH), torch.randn(4, 8, WIDTH)
        tensors |= {f"inputs/{step}": x, f"targets/{step}": target}
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x.double()), target.double()).backward()
        optimizer.step()
    save_file(tensors | named("end", model), output, {"torch": torch.__version__})


if __name__ == "__main__":
    main(sys.argv[1])
