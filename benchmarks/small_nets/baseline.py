"""PyTorch baselines for the small_nets benchmark: fp32 weights under bf16 autocast, with the fused Adam.

A case is named as ours is: small_nets/cuda/32-64x2/16384 or small_nets/cuda/grid/262144. The variants:
  eager    as it comes
  graphed  the loss under torch.compile, and the whole step replayed as a CUDA graph
"""

import math
import re

import torch
from torch import Tensor, nn

from benchmarks.common.timing import main, report_small_step


class HashGrid(nn.Module):  # type: ignore[misc, unused-ignore]
    """16 levels of 2 features over the unit square, with at most 2^15 entries each."""

    def __init__(self) -> None:
        super().__init__()
        scales = [16 * 1.5**level - 1 for level in range(16)]
        self.scales = torch.tensor(scales)[:, None, None]
        self.sides = torch.tensor([math.ceil(scale) + 1 for scale in scales])[:, None]
        self.sizes = ((self.sides**2 + 7) // 8 * 8).clamp(max=2**15)
        self.firsts = self.sizes.cumsum(0) - self.sizes
        self.corners = torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]])
        self.table = nn.Parameter(torch.empty(int(self.sizes.sum()), 2).uniform_(-1e-4, 1e-4))

    def forward(self, points: Tensor) -> Tensor:
        place = self.scales * points[:, None, None] + 0.5
        lower = place.floor()
        x, y = (lower.long() + self.corners).unbind(-1)
        index = torch.where(self.sides**2 <= self.sizes, x + y * self.sides, x ^ (y * 2654435761))
        along_x, along_y = torch.where(self.corners == 1, place - lower, 1 - (place - lower)).unbind(-1)
        return ((along_x * along_y)[..., None] * self.table[self.firsts + index % self.sizes]).sum(2).flatten(1)


def measure(case: str, variant: str) -> None:
    torch.set_default_device("cuda")
    name, rows = case.split("/")[2:]
    inputs, width, hidden = (32, 64, 2) if name == "grid" else map(int, re.split("[-x]", name))
    model = nn.Sequential(HashGrid()) if name == "grid" else nn.Sequential()
    for size in (inputs, *[width] * (hidden - 1)):
        model.extend([nn.Linear(size, width, bias=False), nn.ReLU()])
    model.append(nn.Linear(width, 3, bias=False))
    x, target = torch.rand(int(rows), 2 if name == "grid" else inputs), torch.rand(int(rows), 3)
    torch.set_default_device(None)  # torch.compile would have to trace its hook
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=True)

    def loss() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return nn.functional.mse_loss(model(x), target)

    report_small_step(loss, optimizer, case, variant)


if __name__ == "__main__":
    main(__doc__, r"small_nets/cuda/(\d+-\d+x[1-9]\d*|grid)/[1-9]\d*", ("eager", "graphed"), measure)
