"""An adapter's command for vLLM, against vLLM's source. vLLM itself needs a GPU."""

import ast
import json
import re
import shlex
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import ftcli
from peft import PeftModel
from safetensors.torch import load_file
from toys import save_model, tiny_model
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ftcli import export
from ftcli.generation.vllm_lora import ADAPTS_EMBEDDINGS

pytestmark = pytest.mark.slow
TRAIN = ("train", "base_model=base", "trainer.max_steps=2", "optimizer.learning_rate=1e-2")


def source(name):
    if not (wheel := next(Path(sys.prefix).glob("vllm/vllm-*.whl"), None)):
        pytest.skip("`make servers` downloads vLLM's source")
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(f"vllm/{name}.py").decode()


def serve_command():
    words = shlex.split(export("run", adapter_only=True)["serve"][0])
    flags = source("engine/arg_utils")
    assert all(f'"{word}"' in flags for word in words if word.startswith(("--enable", "--max")))
    return words


def declares_embeddings(family):
    entry = rf'"{MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]}": \(\s*"(?:vllm\.models\.)?(\w+)"'
    module = re.search(entry, source("model_executor/models/registry"))[1]
    code = source(f"model_executor/models/{'transformers/causal' if module == 'transformers' else module}")
    return bool(re.search(r'embedding_modules = \{[^}]*"lm_head"', code))


def test_lora_on_the_embedding_or_head_is_switched_on_or_refused(project):
    assert all(map(declares_embeddings, ADAPTS_EMBEDDINGS))
    save_model(tiny_model(), Path("base"))
    project.run(*TRAIN, "adapter.target_modules=[q_proj, lm_head]")
    assert "--enable-lora-embedding-modules" in serve_command()

    assert not declares_embeddings("gemma3_text")
    save_model(tiny_model("gemma3_text"), Path("base"))
    project.run(*TRAIN, "adapter.target_modules=[embed_tokens]", "output_dir=other")
    assert "embedding or head of a gemma3_text model" in ftcli("export", "other", "--adapter-only", status=2).stderr


def as_vllm_splits(weights, block, experts):
    """Runs vLLM's conversion on one block's weights. Returns its A and B for the gate, down and up projections."""
    nodes = ast.walk(ast.parse(source("lora/model_manager")))
    function = next(node for node in nodes if getattr(node, "name", "") == "_convert_3d_to_2d_moe_lora")
    scope = {"LoRAModel": None, "FusedMoEWithLoRA": None}
    exec(ast.unparse(function), scope)
    loras = {
        name: SimpleNamespace(
            **{f"lora_{m.lower()}": weights[f"base_model.model.{name}.lora_{m}.weight"] for m in "AB"}
        )
        for name in (block, f"{block}.base_layer")
    }
    manager = SimpleNamespace(
        _get_lora_layer_weights=lambda _, name: loras[name],
        _pop_lora_weights=lambda *_: None,
        model=SimpleNamespace(config=SimpleNamespace(architectures=[""])),
    )
    scope[function.name](
        manager, None, SimpleNamespace(local_num_experts=experts, global_num_experts=experts, ep_rank=0), block
    )
    return zip(loras[block].lora_a, loras[block].lora_b, strict=True)


@pytest.mark.parametrize(("family", "block"), [("qwen3_moe", "mlp"), ("mixtral", "block_sparse_moe")])
def test_vllm_finds_the_experts_lora_and_reads_the_runs_update_from_it(project, family, block):
    assert re.search(rf"self\.{block} = \w*Mo[eE]", source(f"model_executor/models/{family}"))
    save_model(tiny_model(family), Path("base"))
    project.run(*TRAIN, "adapter={r: 2, alpha: 2, experts: true}")
    words = serve_command()
    assert "--enable-mixed-moe-lora-format" in words
    module = json.loads(words[words.index("--lora-modules") + 1])
    assert module == {"name": "run", "path": "run/export", "is_3d_lora_weight": True}
    assert all(f"    {field}: " in source("entrypoints/openai/models/protocol") for field in module)

    before = AutoModelForCausalLM.from_pretrained("base").model.layers[1].mlp.experts
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run/model").merge_and_unload()
    after = tuned.model.layers[1].mlp.experts
    weights = load_file("run/export/adapter_model.safetensors")
    gate, down, up = (
        b @ a for a, b in as_vllm_splits(weights, f"model.layers.1.{block}.experts", len(after.down_proj))
    )
    assert down.abs().max() > 1e-4
    assert torch.allclose(torch.cat([gate, up], dim=1), after.gate_up_proj - before.gate_up_proj, atol=1e-6)
    assert torch.allclose(down, after.down_proj - before.down_proj, atol=1e-6)
