"""On a GPU: the held-out loss of a byte model in FP8, and with 8-bit moments, against the same runs in bf16.

usage: low_precision.py LAMINATE TEXT OTHER_TEXT      The texts should have at least 20 MB and 5 MB.

Each seed pretrains on TEXT in each way. The bf16 result is then fine-tuned on OTHER_TEXT in each way.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

SEEDS, BLOCK = (1, 2, 3), 1 << 14
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
WAYS = {"bf16": [], "FP8": ["--fp8-weights=*"], "8-bit moments": ["--moments=8bit"]}

# Each stage's options, and how much worse than bf16 its mean may be.
STAGES = {"pretraining": (["--steps=1000"], 0.01), "fine-tuning": (["--steps=250", "--lr=2e-5"], 0.003)}


def split(text, folder):
    """Options that hold out every 50th block of the text."""
    data = text.read_bytes()
    blocks = [data[start : start + BLOCK] for start in range(0, len(data), BLOCK)]
    folder.mkdir()
    (folder / "held.txt").write_bytes(b"".join(blocks[::50]))
    (folder / "train.txt").write_bytes(b"".join(block for index, block in enumerate(blocks) if index % 50))
    return [f"--data={folder / 'train.txt'}", f"--eval-data={folder / 'held.txt'}"]


def held_out_loss(program, model, out, options):
    common = ["--device=cuda", "--dtype=bf16", "--batch=16", "--seq=1024", "--save-every=0", "--eval-every=100000"]
    words = [program, "train", f"--model={model}", f"--out={out}", *common, *options]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert ("FP8: 16 matrices" in result.stderr) == (WAYS["FP8"][0] in options), result.stderr
    return json.loads((out / "log.jsonl").read_text().splitlines()[-1])["eval_loss"]


def main(program, texts, folder):
    config = folder / "config.json"
    config.write_text(json.dumps({"model_type": "llama", "vocab_size": 256, "max_position_embeddings": 1024} | SIZES))
    passed = True
    for (stage, (options, allowed)), text in zip(STAGES.items(), texts, strict=True):
        data = split(text, folder / stage)
        with ThreadPoolExecutor(len(WAYS) * len(SEEDS)) as pool:
            runs = {
                way: [
                    pool.submit(
                        held_out_loss,
                        program,
                        config if stage == "pretraining" else folder / "pretraining" / f"bf16 {seed}" / "model",
                        folder / stage / f"{way} {seed}",
                        [*options, *data, *own, f"--seed={seed}"],
                    )
                    for seed in SEEDS
                ]
                for way, own in WAYS.items()
            }
        losses = {way: [run.result() for run in own] for way, own in runs.items()}
        for way, own in losses.items():
            change = mean(own) / mean(losses["bf16"]) - 1
            print(f"{stage}, {way}:", *(f"{loss:.4f}" for loss in own), f"mean {mean(own):.4f} ({change:+.2%})")
            passed &= change <= allowed
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(sys.argv[1], map(Path, sys.argv[2:4]), Path(scratch)) else 1)
