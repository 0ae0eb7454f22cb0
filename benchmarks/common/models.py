"""The decoders that the baselines know by name: the library's presets, and the published shapes of models.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    tied: bool


PRESETS = {
    "tiny": Shape(4, 128, 2, 2, 384, 256, False),
    "135m": Shape(30, 576, 9, 3, 1536, 49152, True),
    "1b": Shape(16, 2048, 32, 8, 8192, 128256, True),
    "7b": Shape(32, 4096, 32, 8, 14336, 32768, False),
}
PUBLISHED = json.loads(Path(__file__).with_name("models.json").read_text())


def hub_config(name: str, length: int) -> Any:  # noqa: ANN401
    """transformers' config of either kind, for sequences of up to this length."""
    import transformers

    if name in PUBLISHED:
        return transformers.AutoConfig.for_model(**PUBLISHED[name], max_position_embeddings=length)
    shape = PRESETS[name]
    return transformers.AutoConfig.for_model(
        "llama",
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.hidden,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=length,
    )
