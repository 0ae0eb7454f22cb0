"""Writes tests/data/adapters: PEFT folders over the checkpoints of tests/data/decoders, bases that bitsandbytes has
quantised, and what peft makes of them in fp32.

usage: adapters.py FOLDER      FOLDER/../decoders must exist
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import bitsandbytes.functional as bnb
import torch
from decoders import BATCH, OPTIMIZERS, ROWS, STEPS, load, loss_of
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]

# The base, the adapter's settings, and whether the base is quantised: "plain", or "nested" with double quantisation.
CASES = {
    "all": ("llama_biases", {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}, None),
    "subset": (
        "qwen2",
        {"r": 8, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"]}
        | {"layers_to_transform": [1], "modules_to_save": ["norm"]},
        None,
    ),
    "ends": ("llama3", {"r": 2, "target_modules": ["embed_tokens", "lm_head", "k_proj"]}, None),
    "untied": ("granite", {"r": 2, "target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}, None),
    "tied": (
        "qwen2_layer_types",
        {"r": 2, "target_modules": ["down_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        None,
    ),
    "phi3": ("phi3", {"r": 2, "target_modules": "all-linear"}, None),
    "qwen3": ("qwen3", {"r": 2, "target_modules": "all-linear"}, None),
    "olmo2": ("olmo2", {"r": 2, "target_modules": "all-linear"}, None),
    "gemma3": ("gemma3", {"r": 2, "target_modules": r".*language_model.*(_proj|embed_tokens)"}, None),
    "gpt2": ("gpt2", {"r": 2, "target_modules": "all-linear", "fan_in_fan_out": True}, None),
    "positions": ("gpt2", {"r": 2, "target_modules": ["wpe", "c_fc"], "fan_in_fan_out": True}, None),
    "qwen3_moe": ("qwen3_moe", {"r": 2, "target_modules": ATTENTION}, None),
    "qwen3_5": ("qwen3_5", {"r": 2, "target_modules": r".*language_model.*_proj\w*"}, None),
    "nf4_qwen3_5": ("qwen3_5_text", {"r": 2, "target_modules": "all-linear"}, "plain"),
    "nf4": ("llama_biases", {"r": 2, "target_modules": "all-linear"}, "plain"),
    "nf4_nested": ("qwen2", {"r": 2, "target_modules": ATTENTION}, "nested"),
    "nf4_gpt2": ("gpt2", {"r": 2, "target_modules": ["c_attn"]}, "plain"),
}


def write_quantised(source, folder, nested):
    """With `nested`, one projection stays as it is, though it is stored fused with others that do not."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        llm_int8_skip_modules=["lm_head", "model.layers.0.self_attn.k_proj"] if nested else None,
    )
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, quantization_config=config)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def saved(model, name, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, **options)
        return load_file(Path(folder) / name)


def expected_of(base, adapter, data):
    model = PeftModel.from_pretrained(load(base), adapter, is_trainable=True)
    for module in model.modules():  # that path of bitsandbytes computes in bf16
        module.support_avx512bf16_for_cpu = False
    loss, count = loss_of(model, data, range(ROWS))
    prompt = torch.tensor([[5, 6, 7]])
    for _ in range(8):
        prompt = torch.cat((prompt, model(prompt).logits[:, -1:].argmax(-1)), 1)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == dims], "weight_decay": 0.1 * (dims - 1)} for dims in (1, 2)]
    optimizer, log = OPTIMIZERS["adamw"](groups), []
    for step in range(STEPS):
        optimizer.zero_grad()
        own, _ = loss_of(model, data, range(step * BATCH, (step + 1) * BATCH))
        own.backward()
        log.append([own.item(), torch.nn.utils.clip_grad_norm_(trained, 0.5).item()])
        optimizer.step()
    return {
        "eval": torch.tensor([loss.item(), count]),
        "greedy": prompt[0].float(),
        "log": torch.tensor(log),
        "weights": flat(saved(model, "adapter_model.safetensors")),
        "trained_eval": loss_of(model, data, range(ROWS))[0].detach().reshape(1),
    }


def quantised_matrices():
    """Blocks that cross rows, an odd number of elements, a block of zeros, and values in bf16, which often tie."""
    tensors = {}
    for name, shape in {"even": (24, 128), "odd": (37, 51)}.items():
        matrix = torch.randn(shape).bfloat16().float()
        matrix.view(-1)[64:128] = 0
        codes, state = bnb.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
        values = bnb.dequantize_4bit(codes, state).reshape(shape)
        tensors |= {f"{name}/matrix": matrix.bfloat16(), f"{name}/values": values, f"{name}/scales": state.absmax}
        tensors[f"{name}/codes"] = codes.flatten().half()
    return tensors


def write_tower(root, source, data):
    """Gemma with its vision tower quantised and adapted too. Only the text model's adapters have moved."""
    torch.manual_seed(0)
    base, adapter = root / "tower" / "base", root / "tower" / "adapter"
    write_quantised(source, base, False)
    model = get_peft_model(load(base), LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "fc1"]))
    for name, module in model.named_modules():
        module.support_avx512bf16_for_cpu = False
        if "language_model" in name and name.endswith("lora_B.default"):
            module.weight.data.normal_(std=0.1)
    model.save_pretrained(adapter)
    (adapter / "README.md").unlink()
    name_base(adapter, "base")
    fc1 = next(own for name, own in model.named_parameters() if name.endswith("layers.0.mlp.fc1.base_layer.weight"))
    loss = loss_of(model, data, range(ROWS))[0].detach().reshape(1)
    values = bnb.dequantize_4bit(fc1.data, fc1.quant_state).flatten()
    save_file({"eval": loss, "fc1": values}, root / "tower.expected.safetensors")


def name_base(adapter, name):
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": name}) + "\n")


def main(root):
    decoders = root.parent / "decoders"
    data = load_file(decoders / "data.safetensors")
    shutil.rmtree(root, ignore_errors=True)
    for name, (variant, settings, quantised) in CASES.items():
        torch.manual_seed(0)
        base, adapter = decoders / variant, root / name
        if quantised:
            write_quantised(base, base := root / f"{name}.base", quantised == "nested")
        model = get_peft_model(load(base), LoraConfig(task_type="CAUSAL_LM", **settings))
        with torch.no_grad():
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.add_(torch.randn_like(weight) * 0.1)
        model.save_pretrained(adapter)
        (adapter / "README.md").unlink()
        save_file(expected_of(base, adapter, data), root / f"{name}.expected.safetensors")
        name_base(adapter, variant)  # last, since peft would look this name up on the hub
    write_tower(root, decoders / "gemma3", data)
    save_file(quantised_matrices(), root / "nf4.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
