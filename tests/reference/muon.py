"""Writes tests/data/decoders/muon*.expected.safetensors: `--optimizer muon` on two models of decoders.py.

usage: muon.py FOLDER
"""

import sys
from pathlib import Path
from unittest import mock

import decoders
import torch
from safetensors.torch import load_file, save_file


class MuonAndAdamW:
    """Muon takes the blocks' matrices, of which none has a row for each token, and no convolution."""

    def __init__(self, groups):
        matrices, vectors = groups
        blocks = [weight for weight in matrices["params"] if len(weight) != decoders.VOCABULARY and weight.dim() == 2]
        rest = [weight for weight in matrices["params"] if len(weight) == decoders.VOCABULARY or weight.dim() > 2]
        self.parts = [
            torch.optim.Muon([matrices | {"params": blocks}], lr=0.01, adjust_lr_fn="match_rms_adamw"),
            decoders.OPTIMIZERS["adamw"]([matrices | {"params": rest}, vectors]),
        ]

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def step(self):
        # PyTorch orthogonalises in bf16. Without that rounding, the comparison can be close.
        with mock.patch.object(torch, "bfloat16", torch.float32):
            for part in self.parts:
                part.step()


def main(root):
    decoders.OPTIMIZERS["muon"] = MuonAndAdamW
    for name, variant in (("muon", "llama"), ("muon_gated", "qwen3_5_text")):
        expected = decoders.train(root / variant, load_file(root / "data.safetensors"), "muon", 0.5)
        save_file(expected, root / f"{name}.expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
