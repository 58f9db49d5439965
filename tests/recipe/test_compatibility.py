"""The table of incompatible features."""

import json
from pathlib import Path

import compatibility_table
import pytest
import torch
from toys import tiny_model

from ftcli.build.runner import _build_scorer
from ftcli.errors import InputError
from ftcli.model.structure import has_module_per_expert
from ftcli.recipe import compatibility, keys
from ftcli.recipe.compatibility import HYBRID, IMAGES, INCOMPATIBLE, require_compatible
from ftcli.recipe.document import RecipeError
from ftcli.recipe.load import load_recipe

GRPO = "trainer.type=grpo trainer.rewards=[json]"
GKD = "trainer.type=gkd trainer.teacher=owner/teacher"
VLLM = f"{GRPO} trainer.sampling.engine=vllm trainer.sampling.gpus=[1]"
NF4 = "adapter.r=2 base_model.quantization=nf4"
STREAM = "trainer.max_steps=2 data.train.streaming=true"
# The overrides that turn each feature on. The others show only in the rows, the weights or the machine.
OVERRIDES = {
    "FULL_TUNING": "adapter=null",
    "ADAPTER": "adapter.r=2",
    "ADAPTER_DROPOUT": "adapter.dropout=0.1",
    "SAVED_ADAPTER": "adapter.path=./saved",
    "DORA": "adapter.dora=true",
    "EXPERT_LORA": "adapter.experts=true",
    "WHOLE_MODULES": "adapter.modules_to_save=[norm]",
    "QUANTISATION": NF4,
    "INT8": "adapter.r=2 base_model.quantization=int8",
    "INT8_EMBEDDINGS": "adapter.r=2 base_model.quantize_embeddings=true",
    "ROUNDED_BASE": NF4,
    "QUANTIZE_FOR": "trainer.quantize_for=int4",
    "FOR_GGUF": "trainer.quantize_for=q4_0",
    "ANY_HEAD": "trainer.type=reward",
    "SHARDED_NF4": f"{NF4} engine.type=fsdp",
    "HYBRID": "base_model=./hybrid",
    "KTO": "trainer.type=kto",
    "REWARD_MODEL": "trainer.type=reward",
    "EMBED": "trainer.type=embed",
    "GKD": GKD,
    "GRPO": GRPO,
    "ON_POLICY": f"{GKD} trainer.on_policy=0.5",
    "TEACHER_SAMPLES": f"{GKD} trainer.on_policy=0 trainer.teacher_samples=true",
    "DATA_ANSWERS": f"{GKD} trainer.on_policy=0.5",
    "LOSS_TEMPERATURE": f"{GKD} trainer.temperature=2",
    "SERVED_TEACHER": f"{GKD} trainer.teacher_server.url=http://localhost:8000",
    "STORED_TEACHER": f"{GKD} trainer.on_policy=0 trainer.teacher_stored=true",
    "OWN_TOKENIZER": f"{GKD} trainer.on_policy=0 trainer.teacher_tokenizer=own",
    "CONTEXT": f"{GKD} trainer.on_policy=0 trainer.teacher_context=Hi",
    "ROW_CONTEXT": f"{GKD} trainer.on_policy=1 trainer.teacher_context={{notes}}",
    "TRAINED_PROMPTS": "preprocessing.train_on=everything",
    "AGENT": f"{GRPO} trainer.tools=[tools.py:add]",
    "CHORD_ON_TRAINING_ROWS": f"{GRPO} trainer.chord.peak=0.5",
    "SEVERAL_UPDATES": f"{GRPO} trainer.updates=2",
    "ROUTER_BALANCING": "trainer.router_balancing=0.1",
    "FP16": "trainer.precision=fp16",
    "FP8": "trainer.precision=fp8",
    "LOG_RATIOS": "trainer.type=dpo",
    "LENGTH_IN_EPOCHS": "trainer.max_steps=null",
    "INTERVAL_IN_EPOCHS": "trainer.save_every=1epoch",
    "CHOICES": "evaluation.choices=auto",
    "RATE_RACE": "optimizer.learning_rate=auto",
    "GKD_OR_GRPO": GRPO,
    "MUON_CLIP": "optimizer.type=muon_clip",
    "ADAMW_8BIT": "optimizer.type=adamw_8bit",
    "WHOLE_TENSOR_OPTIMIZER": "optimizer.type=adafactor",
    "COMPACT": "optimizer.compact=true trainer.precision=bf16",
    "NOT_BF16": "trainer.precision=fp32",
    "GREEDY": f"{GKD} trainer.sampling.top_k=1",
    "EXTREME_TEMPERATURE": f"{GRPO} trainer.sampling.temperature=3",
    "VLLM": VLLM,
    "STARTED_VLLM": VLLM,
    "SAMPLING_AHEAD": f"{VLLM} trainer.sampling.ahead=true",
    "STREAM": STREAM,
    "ROW_LIMIT": "data.train.limit=3",
    "FIRST_ROWS": "data.train.first=3",
    "HOLD_OUT": "data.eval=2",
    "DEDUPLICATION": "data.deduplicate=true",
    "IMAGES": "data.eval=[a.jsonl,b.jsonl] data.eval.1.images=scan",
    "TRAINING_IMAGES": "data.images=scan",
    "RAW_TEXT_ROWS": "data.text={text}",
    "SYSTEM_MESSAGE": "data.system=Hi",
    "NO_TEMPLATE": "preprocessing.chat_template=none",
    "TEXT_TEMPLATE": "preprocessing.chat_template=chatml_tools",
    "SHARDING": "engine.type=fsdp",
    "FSDP": "engine.type=fsdp",
    "DEEPSPEED": "engine.type=deepspeed",
    "WHOLE_WEIGHTS_ZERO": "engine.type=deepspeed engine.zero_stage=2",
    "SHARDED_GRADIENTS_ZERO": "engine.type=deepspeed engine.zero_stage=2",
    "ZERO_3": "engine.type=deepspeed",
    "OFFLOADED_OPTIMIZER": "engine.type=deepspeed engine.offload=optimizer",
    "OFFLOADED_WEIGHTS": "engine.type=fsdp engine.offload=all",
    "COMPILE": "engine.compile=true",
    "SEQUENCE_PARALLEL": "engine.sequence_parallel=2",
    "MPS": "engine.device=mps",
    "SEVERAL_PROCESSES": "engine.processes=2",
    "CACHED_SOURCE": "",
}
# For these, the overrides of the two features cannot simply be joined.
WITH_ITS_PAIR = {
    compatibility.CACHED_SOURCE: "trainer.max_steps=2 data.train=[a.jsonl,b.jsonl] data.train.1.streaming=true",
    compatibility.GREEDY: f"{GRPO} trainer.sampling.top_k=1",
}
SHOWN_BY = {getattr(compatibility, name): words for name, words in OVERRIDES.items()}


def write_config(folder, config, name="config.json"):
    Path(folder).mkdir()
    Path(folder, name).write_text(json.dumps(config))


def load(*overrides):
    text = "{base_model: owner/model, data: {train: rows.jsonl}}"
    return load_recipe(Path("recipe.yaml"), " ".join(overrides).split(), text=text)


def refusals(*overrides):
    try:
        load(*overrides)
    except RecipeError as error:
        return {".".join(problem.key): problem.message for problem in error.problems}
    return {}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools.py").touch()
    write_config("saved", {"peft_type": "LORA", "r": 2}, "adapter_config.json")
    write_config("hybrid", {"text_config": {"layer_types": ["linear_attention", "full_attention"]}})


def test_each_row_is_refused_and_its_features_alone_are_not():
    for row in INCOMPATIBLE:
        shown = [SHOWN_BY[feature] for feature in (row.first, row.second) if feature in SHOWN_BY]
        assert not any(map(refusals, shown)), row
        if len(shown) == 2:
            both = WITH_ITS_PAIR.get(row.first, " ".join(shown))
            assert list(refusals(both).values()) == [row.reason], row
            continue
        with pytest.raises(InputError, match=row.reason):
            require_compatible(load(*shown), row.second if row.first in SHOWN_BY else row.first)


def test_every_feature_names_real_keys():
    named = {key for row in INCOMPATIBLE for feature in (row.first, row.second) for key in feature.keys.split()}
    assert named <= {".".join(key) for key in keys.all_keys()}


def test_a_feature_that_is_found_later_is_refused_only_where_the_table_says():
    require_compatible(load(GRPO), IMAGES)
    with pytest.raises(InputError, match=r"^engine\.sequence_parallel: .* recurrent or convolutional layers"):
        require_compatible(load("engine.sequence_parallel=2"), HYBRID)


@pytest.mark.parametrize(
    ("config", "is_hybrid"),
    [
        ({"conv_kernel": 4}, True),
        ({"mamba_d_conv": 4, "layer_types": ["mamba", "attention"]}, True),
        ({"mamba_d_conv": 4, "layer_types": ["attention"]}, False),
        ({"audio_config": {"conv_kernel": 4}}, False),
        ("not a config", False),
    ],
)
def test_a_local_teachers_config_shows_whether_it_is_a_hybrid(config, is_hybrid):
    write_config("teacher", config)
    refused = refusals(GKD, "trainer.teacher=./teacher engine.sequence_parallel=2")
    assert list(refused) == ["engine.sequence_parallel"] * is_hybrid


def test_a_saved_adapters_config_shows_its_features():
    write_config("dora", {"use_dora": True}, "adapter_config.json")
    assert list(refusals("adapter.path=dora", VLLM)) == ["adapter.path"]
    assert list(refusals("adapter.path=dora base_model.quantization=nf4 engine.type=fsdp")) == ["engine.type"]


def test_a_module_per_expert_is_refused_and_fused_experts_are_not():
    model = tiny_model("mixtral")
    assert not has_module_per_expert(model)
    model.model.layers[0].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    with pytest.raises(InputError, match="ddp"):
        _build_scorer(model, None, load("engine.type=fsdp"), None, None, trains=True, is_sharded=True)


def test_the_manuals_table_is_current(root):
    assert (root / "docs/reference/compatibility.md").read_text() == compatibility_table.page(), "run make generated"
