"""On a GPU: 300 steps of a byte model in bf16, against PyTorch with fp32 master weights.

usage: bf16_convergence.py LAMINATE TEXT      Both start from the same weights and see the same batches.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, BATCH, LENGTH, LR, WARMUP, LAST = 300, 32, 256, 5e-4, 30, 20


def train_in_pytorch(model, text):
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((2, 0.1), (1, 0))
    ]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True), []
    windows = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).cuda().unfold(0, LENGTH + 1, LENGTH)
    for step in range(1, STEPS + 1):
        rows = windows[torch.arange((step - 1) * BATCH, step * BATCH) % len(windows)].long()
        for group in optimizer.param_groups:
            group["lr"] = LR * min(step / WARMUP, (STEPS + 1 - step) / (STEPS - WARMUP))
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(program, text, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_key_value_heads=4, **sizes))
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder / "start")
    options = f"--steps {STEPS} --batch {BATCH} --seq {LENGTH} --lr {LR} --warmup {WARMUP} --schedule linear"
    options += " --weight-decay 0.1 --betas 0.9,0.95 --clip 1 --dtype bf16 --device cuda --no-shuffle"
    paths = ["--model", folder / "start", "--data", text, "--out", folder / "run"]
    subprocess.run([program, "train", *paths, *options.split()], check=True, stdout=subprocess.DEVNULL)
    ours = [json.loads(line)["loss"] for line in (folder / "run" / "log.jsonl").read_text().splitlines()]
    theirs = train_in_pytorch(model.cuda(), text)
    for count in (1, LAST):
        a, b = sum(ours[-count:]) / count, sum(theirs[-count:]) / count
        print(f"mean loss of the last {count} steps: Laminate {a:.4f}, PyTorch {b:.4f}, apart by {abs(a / b - 1):.2%}")
        assert abs(a / b - 1) < 0.01


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(sys.argv[2]), Path(scratch))
