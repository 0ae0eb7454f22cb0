"""Writes tests/data/fields.safetensors: PyTorch's results for encodings_test.cpp and tables_test.cpp.

usage: fields.py OUTPUT
"""

import math
import sys
from itertools import product

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

STEPS, ROWS = 3, 37
PRIMES = (1, 2654435761, 805459861)


def patterned(rows, cols):
    """Values that the tests can form too, so that the file need not hold a table's."""
    return ((torch.arange(rows * cols) * 37 % 101 - 50) / 64).reshape(rows, cols).double()


class HashGrid(nn.Module):
    """From the description of Instant-NGP's encoding. The table's gradient is sparse."""

    def __init__(self, dims, levels, features, entries, resolution, growth, smoothstep):
        super().__init__()
        self.smoothstep = smoothstep
        self.scales = [torch.tensor(resolution * growth**level - 1).float().item() for level in range(levels)]
        self.sides = [math.ceil(scale) + 1 for scale in self.scales]
        self.sizes = [min(-(-(side**dims) // 8) * 8, entries) for side in self.sides]
        self.weight = nn.Parameter(patterned(sum(self.sizes), features))

    def forward(self, x):
        levels, first, dims = [], 0, x.shape[1]
        for scale, side, size in zip(self.scales, self.sides, self.sizes, strict=True):
            place = scale * x + 0.5
            t = place - place.floor()
            t = t * t * (3 - 2 * t) if self.smoothstep else t
            total = 0
            for corner in map(torch.tensor, product((0, 1), repeat=dims)):
                vertex, index = place.floor().long() + corner, 0
                for axis in range(dims):
                    own = vertex[:, axis]
                    index = index + own * side**axis if side**dims <= size else index ^ own * PRIMES[axis]
                entries = F.embedding(first + index % 2**32 % size, self.weight, sparse=True)
                total = total + torch.where(corner == 1, t, 1 - t).prod(1, keepdim=True) * entries
            levels.append(total)
            first += size
        return torch.cat(levels, 1)


class FourierFeatures(nn.Module):
    def forward(self, x):
        angles = x[..., None] * math.pi * 2 ** torch.arange(5)
        return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)


class Sine(nn.Module):
    def forward(self, x):
        return (3 * x).sin()


def train(name, first, width, inputs):
    """`first` has any table, and takes SparseAdam. Each step has inputs of its own."""
    model = nn.Sequential(first, nn.Linear(width, 9), Sine(), nn.Linear(9, 3)).double()
    for weight in model[1:].parameters():
        weight.data = patterned(1, weight.numel()).reshape(weight.shape) / 4
    optimizers = [torch.optim.AdamW(model[1:].parameters(), lr=0.01)]
    optimizers += [torch.optim.SparseAdam([table], lr=0.05, betas=(0.8, 0.9), eps=1e-4) for table in first.parameters()]
    result, losses = {"inputs": inputs.flatten(0, 1)}, []
    for step, given in enumerate(inputs):
        x = given.double().requires_grad_() if given.is_floating_point() else given[:, 0]
        loss = F.mse_loss(model(x), patterned(ROWS, 3))
        loss.backward()
        if step == 0 and x.requires_grad:
            result["input_gradient"] = x.grad
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    result |= {"losses": torch.tensor(losses)} | model.state_dict()
    return {f"{name}/{key}": value.float() for key, value in result.items()}


def points(dims):
    """A few lie on the edges of the unit cube, or outside it."""
    x = torch.rand(STEPS, ROWS, dims)
    x[:, 0], x[:, 1], x[:, 2, 0], x[:, 3, 1] = 0, 1, -0.31, 1.73
    return x


if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = train("plane", HashGrid(2, 5, 2, 500, 6, 1.7, False), 10, points(2))
    tensors |= train("space", HashGrid(3, 3, 3, 128, 3, 1.6, True), 9, points(3))
    tensors |= train("waves", FourierFeatures(), 30, points(3))
    ids = torch.randint(20, (STEPS, ROWS, 1)) * 54 + 3
    tensors |= train("table", nn.Embedding(1030, 3, sparse=True, _weight=patterned(1030, 3)), 3, ids)
    save_file(tensors, sys.argv[1])
