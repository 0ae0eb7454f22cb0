"""Writes tests/data/decoders: tiny random checkpoints, and what transformers makes of them in fp32.

usage: decoders.py FOLDER
"""

import json
import shutil
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

VOCABULARY, ROWS, LENGTH, BATCH, STEPS = 23, 14, 12, 4, 3
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 12,
    "intermediate_size": 13,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": None, "truncate": False, "beta_fast": 5.0, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.7}
GEMMA3 = {"head_dim": 8, "query_pre_attn_scalar": 3, "sliding_window": 3}
MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 3}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 5, "linear_value_head_dim": 3}
VISION_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "image_size", "patch_size")

# The config.json exactly as it is saved, and the stored type. The float16 one is sharded.
VARIANTS = {
    "llama": ({"model_type": "llama", "num_key_value_heads": None, "rope_theta": 300, "rope_scaling": None}, "float32"),
    "llama3": (
        {
            "model_type": "llama",
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 10,
            "tie_word_embeddings": True,
            "pad_token_id": 3,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3},
        },
        "bfloat16",
    ),
    "llama_biases": (
        {
            "model_type": "llama",
            "attention_bias": True,
            "mlp_bias": True,
            "rms_norm_eps": 1e-2,
            "rope_scaling": {"type": "linear", "factor": 3.0},
        },
        "float32",
    ),
    "mistral": ({"model_type": "mistral", "sliding_window": 2, "head_dim": 8}, "float16"),
    "qwen2": ({"model_type": "qwen2", "sliding_window": 3, "max_window_layers": 0}, "bfloat16"),
    "qwen2_window": (
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
        "bfloat16",
    ),
    "qwen2_layer_types": (
        {
            "model_type": "qwen2",
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "bfloat16",
    ),
    "qwen2_yarn": (
        {
            "model_type": "qwen2",
            "head_dim": 10,
            "rope_theta": 20.0,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48, "beta_fast": 3},
        },
        "bfloat16",
    ),
    "ministral": (
        {
            "model_type": "ministral",
            "head_dim": 8,
            "sliding_window": 3,
            "layer_types": ["full_attention", "sliding_attention"],
            "max_position_embeddings": 200,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 30.0, "original_max_position_embeddings": 40} | YARN,
        },
        "bfloat16",
    ),
    "smollm3": (
        {
            "model_type": "smollm3",
            "pad_token_id": 2,
            "attention_bias": True,
            "mlp_bias": True,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 3,
        },
        "bfloat16",
    ),
    # The data's documents are beyond the original length, but for those of one token. Generation crosses it.
    "phi3": (
        {
            "model_type": "phi3",
            "hidden_size": 16,
            "pad_token_id": 2,
            "sliding_window": 7,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 4,
            "max_position_embeddings": 16,
            "rope_theta": 50.0,
            "rope_scaling": {"type": "yarn", "short_factor": [1.0, 1.3, 1.7], "long_factor": [2.0, 3.5, 6.0]},
        },
        "bfloat16",
    ),
    "qwen3": (
        {
            "model_type": "qwen3",
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 6,
            "attention_bias": True,
            "rms_norm_eps": 1e-2,
            "use_sliding_window": True,
            "sliding_window": 3,
            "max_window_layers": 1,
        },
        "bfloat16",
    ),
    "granite": (
        {
            "model_type": "granite",
            "tie_word_embeddings": True,
            "mlp_bias": True,
            "embedding_multiplier": 1.7,
            "attention_multiplier": 0.9,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.3,
        },
        "bfloat16",
    ),
    "olmo2": ({"model_type": "olmo2", "attention_bias": True, "rope_theta": 40.0}, "bfloat16"),
    "olmo3": (
        {
            "model_type": "olmo3",
            "num_hidden_layers": 4,
            "hidden_size": 8,
            "intermediate_size": 5,
            "rms_norm_eps": 0.1,
            "head_dim": 8,
            "sliding_window": 3,
            "rope_theta": 20.0,
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48},
        },
        "bfloat16",
    ),
    "gemma3_text": (
        {
            "model_type": "gemma3_text",
            **GEMMA3,
            "attention_bias": True,
            "final_logit_softcapping": 1.5,
            "sliding_window_pattern": 2,
            "rope_theta": 30.0,
            "rope_local_base_freq": 7.0,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
        "bfloat16",
    ),
    "gemma3": (
        {
            "model_type": "gemma3",
            "text_config": COMMON
            | GEMMA3
            | {
                "layer_types": ["full_attention", "sliding_attention"],
                "final_logit_softcapping": 0.5,
                "rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 9.0}},
            },
            "vision_config": dict.fromkeys(VISION_SIZES, 2) | {"num_hidden_layers": 1, "vision_use_head": False},
            "mm_tokens_per_image": 1,
        },
        "bfloat16",
    ),
    "gpt2": (
        {
            "model_type": "gpt2",
            "vocab_size": VOCABULARY,
            "n_embd": 10,
            "n_head": 2,
            "n_layer": 2,
            "n_inner": 13,
            "n_positions": 14,
            "layer_norm_epsilon": 1e-2,
            "pad_token_id": 2,
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
        },
        "bfloat16",
    ),
    "qwen3_moe": (
        {"model_type": "qwen3_moe", **MIXTURE, "norm_topk_prob": True, "mlp_only_layers": [0]}
        | {"use_sliding_window": True, "sliding_window": 3},
        "bfloat16",
    ),
    "qwen3_moe_balance": (
        {"model_type": "qwen3_moe", **MIXTURE, "output_router_logits": True, "router_aux_loss_coef": 0.3},
        "bfloat16",
    ),
    "qwen3_5_text": (
        {"model_type": "qwen3_5_text", **DELTA, "head_dim": 10, "attention_bias": True, "rms_norm_eps": 1e-2}
        | {"full_attention_interval": 2, "partial_rotary_factor": 0.6, "rope_theta": 30.0},
        "bfloat16",
    ),
    "qwen3_5": (
        {
            "model_type": "qwen3_5",
            "tie_word_embeddings": True,
            "text_config": COMMON
            | DELTA
            | {
                "head_dim": 16,
                "linear_conv_kernel_dim": 3,
                # A head's output can be nearly zero. At the default, its norm then magnifies one ulp to 1e-4.
                "rms_norm_eps": 0.03,
                "tie_word_embeddings": True,
                "layer_types": ["full_attention", "linear_attention"],
                "rope_parameters": {"rope_type": "default", "rope_theta": 9.0, "mrope_section": [1, 1, 0]},
            },
            "vision_config": dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 4)
            | dict.fromkeys(("depth", "num_heads", "patch_size", "spatial_merge_size", "num_position_embeddings"), 1),
        },
        "bfloat16",
    ),
}

# The same settings stand in tests/tools/test_transformers.py.
OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4),
}


def make_data():
    """Rows with masked labels, of which every other one packs several documents."""
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH))
    labels = ids.masked_fill(torch.rand(ROWS, LENGTH) < torch.linspace(0, 0.7, ROWS).roll(2)[:, None], -100)
    positions = torch.arange(LENGTH).repeat(ROWS, 1)
    positions[::2] = torch.tensor([0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4, 5])
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


def loss_of(model, data, rows):
    """Each document goes through the model by itself, so nothing can cross a boundary."""
    total, count, routed = 0, 0, []
    for row in rows:
        starts = (data["position_ids"][row] == 0).nonzero().flatten().tolist()
        for begin, end in pairwise([*starts, LENGTH]):
            output = model(data["input_ids"][row : row + 1, begin:end])
            logits = output.logits[0, :-1]
            # A row's last token is only a label to Laminate, so no router sees it.
            routed += [own[: LENGTH - 1 - begin] for own in output.get("router_logits") or []]
            labels = data["labels"][row, begin + 1 : end]
            total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            count += int((labels != -100).sum())
    if not routed:
        return total / count, count
    balance = load_balancing_loss_func(tuple(routed), model.num_experts, model.num_experts_per_tok)
    return total / count + model.router_aux_loss_coef * balance, count


def maker_of(config):
    """AutoModelForCausalLM would leave out Qwen3.5's vision tower."""
    return AutoModelForImageTextToText if config.model_type == "qwen3_5" else AutoModelForCausalLM


def load(folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return maker_of(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32, **plain)


def is_offset(family, name):
    return "gemma" in family or ("qwen3_5" in family and "linear_attn" not in name)


def write_checkpoint(folder, settings, dtype):
    sizes = {} if settings["model_type"] in ("gemma3", "gpt2", "qwen3_5") else COMMON
    config = sizes | settings | {"dtype" if "rope_parameters" in settings else "torch_dtype": dtype}
    parsed = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = maker_of(parsed).from_config(parsed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = ("norm" in name or "ln_" in name) and not is_offset(config["model_type"], name)
            weight.normal_(1 if is_gain else 0, 0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="2KB" if dtype == "float16" else "1GB")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "generation_config.json").unlink()


def train(folder, data, optimizer_name, clip):
    model = load(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer, log = OPTIMIZERS[optimizer_name](groups), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss, count = loss_of(model, data, range(step * BATCH, (step + 1) * BATCH))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        optimizer.step()
        log.append([loss.item(), count, norm.item()])
    with tempfile.TemporaryDirectory() as saved:  # for the names that files have
        model.save_pretrained(saved)
        tensors = load_file(Path(saved) / "model.safetensors")
    weights = torch.cat([tensors[name].flatten() for name in sorted(tensors)])
    return {f"{optimizer_name}/{clip}/log": torch.tensor(log), f"{optimizer_name}/{clip}/weights": weights}


def main(root):
    root.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    data = make_data()
    save_file(data, root / "data.safetensors")
    for name, (settings, dtype) in VARIANTS.items():
        shutil.rmtree(root / name, ignore_errors=True)
        write_checkpoint(root / name, settings, dtype)
        model = load(root / name)
        loss, count = loss_of(model, data, range(ROWS))
        prompt = torch.tensor([[5, 6, 7]])
        for _ in range(8):
            prompt = torch.cat((prompt, model(prompt).logits[:, -1:].argmax(-1)), 1)
        expected = {"eval": torch.tensor([loss.item(), count]), "greedy": prompt[0].float()}
        for optimizer in OPTIMIZERS:
            for clip in (0, 0.5):
                expected |= train(root / name, data, optimizer, clip)
        save_file(expected, root / f"{name}.expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
