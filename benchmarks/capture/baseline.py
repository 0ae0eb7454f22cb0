"""PyTorch baselines for the capture benchmark: six residual LayerNorm-GELU blocks, MSE and SGD, with TF32 GEMMs.

A case is capture/cuda/BATCHxLENGTHxWIDTH. The variants:
  eager     as it comes, with the fused SGD
  compiled  the loss under torch.compile
  graphed   that, with the whole step replayed as a CUDA graph
The case capture/cpu/784-512-10/real_time predicts one row in inference mode, `eager` or `compiled`.
"""

import torch
from torch import Tensor, nn

from benchmarks.common.timing import main, report, report_small_step


def predict_one_row(case: str, variant: str) -> None:
    if variant == "graphed":
        raise SystemExit(f"{case}: the CPU has no graphs")
    net = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
    predict, x = net if variant == "eager" else torch.compile(net), torch.randn(1, 784)
    with torch.inference_mode():
        report(lambda: predict(x), device="cpu", runs=2000, case=case, variant=variant)


def measure(case: str, variant: str) -> None:
    if "/cpu/" in case:
        predict_one_row(case, variant)
        return
    torch.set_default_device("cuda")
    torch.backends.cuda.matmul.allow_tf32 = True
    batch, length, width = map(int, case.rpartition("/")[2].split("x"))
    wide = 4 * width
    model = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width)) for _ in range(6)
    )
    x, target = torch.randn(2, batch, length, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, fused=True)

    def loss() -> Tensor:
        y = x
        for block in model:
            y = y + block(y)
        return nn.functional.mse_loss(y, target)

    report_small_step(loss, optimizer, case, variant)


if __name__ == "__main__":
    main(__doc__, r"capture/(cuda/\d+x\d+x\d+|cpu/784-512-10/real_time)", ("eager", "compiled", "graphed"), measure)
