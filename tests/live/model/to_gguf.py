"""Download a SmolLM2 instruct model and write it as a Q8_0 GGUF file, without PyTorch.

Usage: python to_gguf.py HF_REPO OUTPUT.gguf
"""

import json
import struct
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


def read_tensors(path):
    """Yield (name, float32 array) from a bfloat16 safetensors file."""
    with path.open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        for name, info in header.items():
            if info["dtype"] != "BF16":
                sys.exit(f"{name}: expected BF16, found {info['dtype']}")
            start, end = info["data_offsets"]
            file.seek(8 + size + start)
            bits = np.frombuffer(file.read(end - start), "<u2").astype(np.uint32) << 16
            yield name, bits.view(np.float32).reshape(info["shape"])


def interleave(weight, heads):
    """Reorder rotary halves from the Transformers layout to llama.cpp's."""
    halves = weight.reshape(heads, 2, weight.shape[0] // heads // 2, -1)
    return halves.swapaxes(1, 2).reshape(weight.shape)


def add_architecture(writer, config):
    """Describe the shape of the network."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)


def add_tokenizer(writer, config, tokenizer):
    """Describe the byte-pair vocabulary."""
    vocab = tokenizer["model"]["vocab"]
    tokens = sorted(vocab, key=vocab.get)
    special = {t["content"] for t in tokenizer["added_tokens"] if t["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_weights(writer, config, path):
    """Add every tensor, with the matrices quantised."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, weight in read_tensors(path):
        if name.endswith("q_proj.weight"):
            weight = interleave(weight, heads)
        elif name.endswith("k_proj.weight"):
            weight = interleave(weight, kv_heads)
        target = names.get_name(name, try_suffixes=(".weight",))
        if weight.ndim == 1:
            writer.add_tensor(target, weight)
        else:
            writer.add_tensor(target, gguf.quantize(weight, q8), raw_dtype=q8)


def convert(repo, output, scratch):
    """Work in `scratch`, so that `output` appears only once it is whole."""

    def fetch(name):
        return Path(hf_hub_download(repo, name, local_dir=scratch))

    config = json.loads(fetch("config.json").read_bytes())
    partial = scratch / "model.gguf"
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_name(repo.split("/")[-1])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    add_architecture(writer, config)
    add_tokenizer(writer, config, json.loads(fetch("tokenizer.json").read_bytes()))
    add_weights(writer, config, fetch("model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(output)


if __name__ == "__main__":
    repo, output = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir=Path(output).resolve().parent) as scratch:
        convert(repo, output, Path(scratch))
