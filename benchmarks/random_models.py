"""Models of realistic shapes with seeded random weights. This saves one, for specc and its peers to read."""

import argparse
from pathlib import Path
from typing import Any

import transformers

from specc.frontend.sources.stand_ins import stand_in

# The width, the MLP's, and the dense model's MLP's, which makes up for its smaller mixers.
SIZES = {"2b": (2048, 6144, 7616), "0.8b": (1024, 3584, 5056)}
_QWEN3_5 = {"vocab_size": 248320, "num_hidden_layers": 24, "tie_word_embeddings": True}
_QWEN3_5 |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
# A few layers, and a vocabulary that leaves them most of the work.
_SHORTENED = {"vocab_size": 49152, "num_hidden_layers": 4, "tie_word_embeddings": True, "hidden_size": 2048}


def hybrid(size: str = "2b") -> Any:
    """Qwen3.5's pattern: three layers of the gated delta net to each of attention."""
    hidden, mlp, _ = SIZES[size]
    config = transformers.Qwen3_5TextConfig(
        hidden_size=hidden, intermediate_size=mlp, linear_num_value_heads=16, **_QWEN3_5
    )
    return stand_in(transformers.Qwen3_5ForCausalLM, config)


def dense(size: str = "2b") -> Any:
    hidden, _, mlp = SIZES[size]
    config = transformers.Qwen3Config(hidden_size=hidden, intermediate_size=mlp, **_QWEN3_5)
    return stand_in(transformers.Qwen3ForCausalLM, config)


def experts() -> Any:
    """Layers of Qwen3-30B-A3B."""
    routing = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(norm_topk_prob=True, **routing, **heads, **_SHORTENED)
    return stand_in(transformers.Qwen3MoeForCausalLM, config)


def latent() -> Any:
    """DeepSeek-V2-Lite's attention, and a dense MLP as wide as the experts that a token uses."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
    config = transformers.DeepseekV3Config(
        intermediate_size=11264, first_k_dense_replace=4, max_position_embeddings=32768, **heads, **_SHORTENED
    )
    return stand_in(transformers.DeepseekV3ForCausalLM, config)


def main() -> None:
    makers = {each.__name__: each for each in (hybrid, dense, experts, latent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=makers)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="converters to GGUF need one"
    )
    arguments = parser.parse_args()
    model = makers[arguments.kind]()
    for parameter in model.parameters():
        parameter.data = parameter.contiguous()
    model.save_pretrained(arguments.folder, max_shard_size="1GB")
    transformers.AutoTokenizer.from_pretrained(arguments.tokenizer).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
