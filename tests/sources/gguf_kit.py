"""Writes tiny models as GGUF files, with the changes that llama.cpp's converter makes."""

import re

import gguf
import torch
from kit import tiny
from tokenizers.pre_tokenizers import ByteLevel

TOKENS = [*sorted(ByteLevel.alphabet()), "ab", "<|endoftext|>", "<|im_end|>"]
SIZES = {"vocab_size": len(TOKENS), "hidden_size": 64, "intermediate_size": 32, "head_dim": 16}
VOCABULARY = {"model": "gpt2", "pre": "gpt-2", "tokens": TOKENS, "merges": ["a b"], "eos_token_id": 258}
VOCABULARY |= {"token_type": [1] * 257 + [3, 3]}
# The config's name for each key.
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "block_count": "num_hidden_layers",
}
RESPELLED = {
    r"(experts\.\w+_proj)$": r"\1.weight",
    r"(experts\.\w+_proj)_bias$": r"\1.bias",
    r"(sinks|layer_scalar)$": r"\1.weight",
    r"correction_bias$": "correction.bias",
    # Qwen4's
    r"block_inject_weight": "hc_inject",
    r"model.layers.(\d).(attn|mlp)_hyper_connection.(hc_|input_mix_weight_)": r"blk.\1.hc_\2_",
    r"hc_mlp": "hc_ffn",
    r"model.hyper_connection_mixer.(hc_|input_mix_weight_)": "output_hc_",
    r".*ngram_embedding": "per_layer_token_embd",
    r"model.layers.(\d).ple.(\w+?)(_proj)?.weight": r"blk.\1.ple_\2.weight",
    r"model.layers.(\d).self_attn.indexer.(\w)_layer": r"blk.\1.indexer.\2_",
    r"dt_bias$": "dt_proj.bias",
    r"feed_forward.expert_bias$": "feed_forward.expert_bias.bias",
}


def write(path, architecture, keys, tensors, kind=None, **options):
    """Keys with no dot at their start are the architecture's. Matrices are quantized to `kind`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    vocabulary = {f".tokenizer.ggml.{key}": value for key, value in VOCABULARY.items()}
    for key, value in (vocabulary | keys).items():
        name = key[1:] if key[0] == "." else f"{architecture}.{key}"
        if isinstance(value, torch.Tensor):
            writer.add_key_value(name, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            values = tensor.contiguous().numpy()
            is_matrix = name.endswith("weight") and tensor.ndim > 1 and not tensor.shape[-1] % 32
            if kind and is_matrix and "gate_inp" not in name:
                writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def swapped(tensor, *sizes, dim=0):
    """Views that dimension in these sizes, and exchanges the second and third from the end."""
    return (
        tensor.unflatten(dim, sizes).transpose(dim + len(sizes) - 3, dim + len(sizes) - 2).reshape_as(tensor)
    )


def converted(model, architecture, tensors=None):
    """Its usual keys, and its tensors."""
    config, stored = model.config.to_dict(), {}
    like = architecture.replace("qwen4exp", "qwen35moe")
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    names = gguf.get_tensor_name_map(code, config["num_hidden_layers"] + 1)
    for name, tensor in (tensors or model.state_dict()).items():
        if name != "lm_head.weight" or not config["tie_word_embeddings"]:
            for pattern, replacement in RESPELLED.items():
                name = re.sub(pattern, replacement, name)
            for part, values in _changed(name, tensor, like, config).items():
                stored[names.get_name(part, (".weight", ".bias")) or part] = values.squeeze(
                    -2 * (values.ndim > 2)
                )
    keys = {key: config.get(name) for key, name in KEYS.items()}
    return keys | {"rope.freq_base": config["rope_parameters"].get("rope_theta")}, stored


def _changed(name, tensor, architecture, config):
    block = "blk.{}.".format(*re.findall(r"\d+", name + "0"))
    if architecture in ("llama", "granite", "smollm3", "mistral3") and re.search("[qk]_proj", name):
        tensor = swapped(tensor, -1, 2, config["head_dim"] // 2, 1)
    is_shifted = architecture in ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
    if is_shifted and "norm" in name and "linear_attn" not in name:
        tensor = tensor + 1
    if "linear_attn" in name:
        return _delta_net(block, name, -tensor.exp() if "A_log" in name else tensor, architecture, config)
    if found := re.search(r"\.experts\.(gate_up|down)_proj(.*)", name):
        tensor = tensor.mT if architecture == "gpt-oss" and tensor.ndim == 3 else tensor
        if found[1] == "down":
            return {f"{block}ffn_down_exps{found[2]}": tensor}
        gate, up = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
        return {f"{block}ffn_gate_exps{found[2]}": gate, f"{block}ffn_up_exps{found[2]}": up}
    if "index_qk_proj" in name:
        queries, keys = tensor.tensor_split([-config["indexer_head_dim"]])
        return {f"{block}indexer.q_proj.weight": queries, f"{block}indexer.k_proj.weight": keys}
    if name.endswith(("router.scale", "per_expert_scale")):
        return {block + ("ffn_down_exps.scale" if "expert" in name else "ffn_gate_inp.scale"): tensor}
    return {name: tensor}


def _delta_net(block, name, tensor, architecture, config):
    heads, key_width = config["linear_num_key_heads"], config["linear_key_head_dim"]
    group = config["linear_num_value_heads"] // heads
    if "qkvz" in name:
        sizes = [key_width] * 2 + [group * config["linear_value_head_dim"]] * 2
        *qkv, gate = (each.flatten(0, 1) for each in tensor.unflatten(0, (heads, -1)).split(sizes, 1))
        return {f"{block}attn_qkv.weight": torch.cat(qkv), f"{block}attn_gate.weight": gate}
    if architecture == "qwen3next" or ".norm." in name:
        return {name: tensor}
    if "out_proj" in name:
        return {name: swapped(tensor, heads, group, -1, dim=1)}
    first = 2 * heads * key_width if re.search("qkv|conv", name) else 0
    return {name: torch.cat([tensor[:first], swapped(tensor[first:], heads, group, -1)])}


def write_llama(path, keys=(), tensors=(), model=None, **options):
    """A value of None drops a key or tensor."""
    usual, stored = converted(model or tiny(**SIZES), "llama")
    return write(path, "llama", usual | dict(keys), stored | dict(tensors), **options)
