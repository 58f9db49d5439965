"""Exports load and agree under transformers 4.57, which `make install` puts beside the environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import OTHER_FAMILIES, TREE_FAMILIES, long_rope, multimodal, save_model, tiny_model, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftcli import export

OLDER = Path(sys.prefix, "transformers-4.57")
pytestmark = pytest.mark.skipif(not OLDER.is_dir(), reason="transformers 4.57 is not installed")

THETA = {"rope_type": "default", "rope_theta": 123.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LONG = {"short_factor": [1.5] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 24}
BY_LAYER = {"sliding_attention": THETA, "full_attention": {"rope_type": "linear", "rope_theta": 77.0, "factor": 8.0}}
WITHOUT_ROPE = ("gpt2", "opt", "bloom", "mamba", "mpt", "falcon")


def with_rope(family, rope, **changes):
    return lambda: tiny_model(family, **({} if family in WITHOUT_ROPE else {"rope_parameters": dict(rope)}), **changes)


MODELS = {family: with_rope(family, THETA) for family in TREE_FAMILIES | OTHER_FAMILIES} | {
    "gemma3_text": with_rope("gemma3_text", BY_LAYER),
    "llama3 rope": with_rope("llama", THETA | LLAMA3 | {"rope_type": "llama3"}),
    "yarn": with_rope("qwen3", THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}),
    "longrope": long_rope,
    "phi3 longrope": with_rope("phi3", THETA | LONG | {"rope_type": "longrope"}, original_max_position_embeddings=24),
    "gemma3": lambda: multimodal("gemma3"),
}
SEEN = """
def seen(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    # SDPA has no soft-cap. But with ALiBi, 4.57's eager Falcon disagrees with its own SDPA.
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa" if folder == "falcon" else "eager")
    chat = [{"role": "user", "content": "Where is my parcel? The parcel left the depot on Monday."}]
    ids = tokenizer.apply_chat_template(chat, return_dict=False) + tokenizer("Answer: yes.")["input_ids"]
    return ids, list(tokenizer("a")), model(input_ids=torch.tensor([ids])).logits[0, -1].tolist()
"""
IN_OLDER = f"""
import json, sys
sys.modules["kernels"] = None  # the installed one is for version 5
import torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
assert transformers.__version__.startswith("4.57")
{SEEN}
print(json.dumps({{folder: seen(folder) for folder in sys.argv[1:]}}))
"""


@pytest.mark.slow
def test_both_versions_give_the_same_tokens_and_logits(project):
    names = list(MODELS)
    for index, name in enumerate(names):
        base = save_model(
            MODELS[name](), project.folder / f"base-{index}", toy_tokenizer(["bytes", "pieces"][index % 2])
        )
        project.run("train", f"base_model={base}", "trainer.max_steps=1", "--overwrite")
        export("run", name)
    environment = os.environ | {"PYTHONPATH": str(OLDER)}
    done = subprocess.run([sys.executable, "-c", IN_OLDER, *names], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    here = {"torch": torch, "AutoTokenizer": AutoTokenizer, "AutoModelForCausalLM": AutoModelForCausalLM}
    exec(SEEN, here)
    expected = {
        name: (ids, inputs, pytest.approx(logits, abs=1e-3))
        for name, (ids, inputs, logits) in json.loads(done.stdout).items()
    }
    assert [name for name in names if here["seen"](name) != expected[name]] == []
