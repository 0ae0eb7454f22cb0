"""PyTorch baselines for the generate benchmark: transformers' `generate` in bf16, sampling at a temperature of 1.

A case is named as ours is, such as generate/cuda/7b/1x512/token. The variants:
  eager     with its default cache
  compiled  with a static cache, for which it compiles the step of a token and replays it as a CUDA graph
"""

import json
import time

import torch

from benchmarks.common.models import PRESETS, PUBLISHED, hub_config
from benchmarks.common.timing import main

TOKENS = 256


def measure(case: str, variant: str) -> None:
    import transformers

    name, size = case.split("/")[2:4]
    prompts, length = map(int, size.split("x"))
    with torch.device("cuda"):
        config = hub_config(name, length + 1 + TOKENS)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (prompts, length))
    model.generation_config.eos_token_id = None
    cache = {"cache_implementation": "static"} if variant == "compiled" else {}

    def seconds(added: int) -> float:
        began = time.perf_counter()
        model.generate(tokens, max_new_tokens=added, do_sample=True, top_k=0, **cache).cpu()
        return time.perf_counter() - began

    seconds(1 + TOKENS)
    whole = min(seconds(1 + TOKENS) for _ in range(2))
    ms = (whole - min(seconds(1) for _ in range(2))) / TOKENS * 1e3
    row = {"ms": ms, "peak_bytes": torch.cuda.max_memory_allocated(), "torch": torch.__version__}
    print(json.dumps(row | {"device": torch.cuda.get_device_name(), "case": case, "variant": variant}), flush=True)


if __name__ == "__main__":
    models = "|".join([*PRESETS, *PUBLISHED])
    main(__doc__, rf"generate/cuda/({models})/[1-9]\d*x[1-9]\d*/token", ("eager", "compiled"), measure)
