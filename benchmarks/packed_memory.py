"""The memory estimate against real runs on quantised mixtures of experts, with random weights, at two sizes.

python -m benchmarks.packed_memory ROWS.jsonl FOLDER [0.5B] [1.3B]      FOLDER keeps the models, which take 6 GB
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.memory import report
from ftcli.model.compressed import compressed, write_settings
from ftcli.model.grids import Grid, grids_of
from ftcli.recipe.trainers import ServedFormat

LAYERS = {"0.5B": 4, "1.3B": 12}
_SHAPE = {"vocab_size": 49152, "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
_EXPERTS = {
    "qwen3_moe": {"num_experts": 64, "moe_intermediate_size": 512},
    "gpt_oss": {"num_local_experts": 32, "intermediate_size": 1024},
}
_RUN = "adapter.r=4 adapter.experts=true trainer.activation_checkpointing=true data.train.limit=2"
_KEYS = {"nf4": "base_model.quantization=nf4", "mxfp4": "base_model.quantize_embeddings=true", "fp8": "", "int4": ""}


def save(kind: str, layers: int, folder: Path) -> None:
    """Saves a random model: gpt-oss in MXFP4, or else Qwen3-MoE. For nf4 it is in bf16, as published."""
    family = "gpt_oss" if kind == "mxfp4" else "qwen3_moe"
    config = AutoConfig.for_model(family, num_hidden_layers=layers, num_experts_per_tok=4, **_SHAPE, **_EXPERTS[family])
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = (torch.randn(1 << 20) * 0.02).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data = noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()].view(weight.shape).clone()
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    if kind == "mxfp4":
        _store_in_mxfp4(folder)
    elif kind != "nf4":
        _store_compressed(model, ServedFormat(kind), folder)


def _store_in_mxfp4(folder: Path) -> None:
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
    _replace_weights(tensors, folder)
    config = json.loads((folder / "config.json").read_bytes()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def _store_compressed(model: Any, served: ServedFormat, folder: Path) -> None:
    grid = Grid(served, 128)
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        tensors |= compressed(name, weight, grid, torch.bfloat16) if name.endswith("_proj.weight") else {name: weight}
    _replace_weights(tensors, folder)
    rounded = grids_of(model, served)
    write_settings(model, {name: grid for name, weight in model.named_parameters() if weight in rounded}, folder)


def _replace_weights(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    save_file(tensors, folder / "packed", {"format": "pt"})
    (folder / "packed").replace(folder / "model.safetensors")


if __name__ == "__main__":
    for size in sys.argv[3:] or LAYERS:
        for name, keys in _KEYS.items():
            home = Path(sys.argv[2], f"{name}-{size}").absolute()
            if not home.exists():
                save(name, LAYERS[size], home)
            report(Path(sys.argv[1]), f"base_model.name={home} {_RUN} {keys}")
