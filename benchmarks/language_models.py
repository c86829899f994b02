"""The language models that are raced, in each runtime's own format. Each is made on first use."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LanguageModel(NamedTuple):
    repository: str | None  # None for seeded weights.
    head: int = 64


MODELS = {
    "smollm2-135m": LanguageModel(SMALLEST),
    "smollm2-360m": LanguageModel("HuggingFaceTB/SmolLM2-360M-Instruct"),
    "llama-1b": LanguageModel(None),
}
# Llama 3.2's smallest, with SmolLM2's vocabulary: 1.07 billion parameters.
SEEDED = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "initializer_range": 0.02,  # At SmolLM2's 0.042, a network this wide is chaotic.
}


def source(name: str, folder: Path) -> Path:
    """The folder that `transformers` reads."""
    if repository := MODELS[name].repository:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))
    if not (path := folder / name).exists():
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(SMALLEST, **SEEDED)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.to(torch.bfloat16).save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(SMALLEST).save_pretrained(path)
    return path


def built_folder(name: str, folder: Path, precision: str) -> Path:
    """As ONNX Runtime GenAI's builder writes it by default."""
    if not ((path := folder / f"{name}-{precision}") / "genai_config.json").exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-i", str(source(name, folder)), "-o", str(path), "-p", precision]
        command += ["-c", str(folder / "builder"), "--extra_options", "hf_token=false"]
        subprocess.run(command, check=True, capture_output=True)
    return path


def int4_folder(name: str, folder: Path) -> Path:
    return built_folder(name, folder, "int4")


def gguf_file(name: str, folder: Path) -> Path:
    """All matrices in Q4_0. It is only for timing: it has no vocabulary, nor permuted queries."""
    if (path := folder / f"{name}.gguf").exists():
        return path
    import gguf
    from safetensors.torch import load_file

    config = json.loads((source(name, folder) / "config.json").read_text())
    writer, layers = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, tensor in load_file(source(name, folder) / "model.safetensors").items():
        kind = gguf.GGMLQuantizationType["Q4_0" if tensor.ndim == 2 else "F32"]
        data = np.ascontiguousarray(gguf.quantize(tensor.float().numpy(), kind))
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
