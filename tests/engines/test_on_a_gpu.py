"""Whole runs on a real GPU give the steps that they give on a CPU, where other tests hold them to their references."""

import pytest
import torch
import vision
from conftest import JUDGED, REWARDS
from families import shrunk_model
from toys import save_model, tiny_model

from ftcli.commands.doctor.sandbox import Watch
from ftcli.commands.train import train_on_rank
from ftcli.engines.joining import join
from ftcli.engines.ranks import Ranks
from ftcli.forward import activation_memory
from ftcli.recipe.load import load_recipe
from ftcli.recipe.schema import Device
from ftcli.runs.resume import Request

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

GPU = "cuda"
HEADS = {"head_dim": 16}  # the narrowest that FlexAttention takes
TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}  # of a gradient's norm; a loss is to be within a fifth of it
COMMON = ["trainer={batch_size: 5, max_steps: 3, micro_batch_tokens: 160, precision: fp32}", f"data.system={'xq' * 30}"]
COMMON += ["optimizer={type: sgd, learning_rate: 0.02, momentum: 0.5}", "data.eval={path: rows.jsonl, limit: 3}"]
LORA = ["adapter.r=8"]
PAIRS = ["data={train: judged.jsonl, eval: {path: judged.jsonl, limit: 3}}"]
SAMPLED = ["trainer.sampling.max_new_tokens=4"]
GRPO = [*SAMPLED, "trainer.type=grpo", "trainer.group_size=3", "trainer.rewards=[rewards.py:even]"]
TRAINERS = {
    "sft": [],
    "dpo": [*PAIRS, "trainer.type=dpo"],
    "kto": [*PAIRS, "trainer.type=kto", "data.completion={chosen}"],
    "reward": [*PAIRS, "trainer.type=reward"],
    "gkd": [*SAMPLED, "trainer.type=gkd", "trainer.teacher=./teacher"],
    "chord": [*GRPO, "trainer.beta=0.1", "trainer.chord={decay: 3, batch_size: 1}"],
}
ENGINES = {
    "fsdp": "{type: fsdp}",
    "fsdp-offload": "{type: fsdp, offload: all}",
    "zero1": "{type: deepspeed, zero_stage: 1}",
    "zero2": "{type: deepspeed, zero_stage: 2}",
    "zero2-offload": "{type: deepspeed, zero_stage: 2, offload: optimizer}",
    "zero3": "{type: deepspeed, zero_stage: 3}",
    "zero3-offload": "{type: deepspeed, zero_stage: 3, offload: all}",
}
FAMILIES = {
    "qwen3": lambda: tiny_model("qwen3", **HEADS),
    "gemma3": lambda: tiny_model("gemma3_text", **HEADS),
    "gpt_oss": lambda: tiny_model("gpt_oss", **HEADS),
    "qwen3_moe": lambda: tiny_model("qwen3_moe", **HEADS),
    "qwen3_5": lambda: shrunk_model("qwen3_5_text", **HEADS),
    "lfm2": lambda: tiny_model("lfm2", **HEADS),
}


@pytest.fixture(scope="module")
def gpu():
    """One group for all the tests, since DeepSpeed remembers the first that it is given."""
    with join(sharded=True) as ranks:
        yield ranks


@pytest.fixture
def train(project, gpu):
    project.recipe["base_model"] = str(save_model(tiny_model(**HEADS), project.folder / "base"))
    save_model(tiny_model("qwen3", **HEADS), project.folder / "teacher")
    project.write_rows(JUDGED, "judged.jsonl")
    (project.folder / "rewards.py").write_text(REWARDS)

    def train(device, *overrides, stop_after=None):
        project.save()
        recipe = load_recipe(project.path, [*COMMON, f"output_dir={device}-run", *overrides])
        ranks = gpu if device == "gpu" else Ranks(torch.device("cpu"))
        watch = Watch(stop_after)
        outcome = train_on_rank(
            recipe.updated("engine", device=Device(ranks.device.type)), Request(), ranks, watch.stop, watch
        )
        assert not [text for text in watch.warnings if text.startswith(("Running on", "Flex", "Compiling", "Sampl"))]
        return outcome

    return train


def assert_same_steps(found, expected, precision="fp32"):
    assert found.state.device == GPU and len(found.history.lines) == len(expected.history.lines)
    for ours, theirs in zip(found.history.lines, expected.history.lines, strict=True):
        tolerance = TOLERANCE[precision]
        assert ours.get("loss", 0) == pytest.approx(theirs.get("loss", 0), tolerance / 5, 1e-5), ours
        assert ours.get("grad_norm", 0) == pytest.approx(theirs.get("grad_norm", 0), tolerance), ours


@pytest.mark.parametrize("adapter", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_trainer(train, trainer, adapter):
    assert_same_steps(*(train(device, *TRAINERS[trainer], *adapter) for device in ("gpu", "cpu")))


@pytest.mark.parametrize("adapter", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_when_stopped_and_resumed(train, engine, precision, adapter):
    settings = [*adapter, f"engine={ENGINES[engine]}", f"trainer.precision={precision}"]
    assert train("gpu", *settings, stop_after=1).state.status == "stopped"
    assert_same_steps(train("gpu", *settings), train("cpu", *adapter), precision)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit", "adafactor", "muon", "muon_clip"])
def test_each_optimizer_when_stopped_and_resumed(train, optimizer):
    settings = [f"optimizer={{type: {optimizer}, learning_rate: 1e-3}}"]
    train("gpu", *settings, stop_after=1)
    assert_same_steps(train("gpu", *settings), train("cpu", *settings))


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_qlora(train, engine):
    if engine == "fsdp" and torch.__version__ < "2.13":
        pytest.skip("this torch cannot shard nf4")
    settings = [*LORA, "base_model={name: ./base, quantization: nf4}", "trainer.precision=bf16"]
    assert_same_steps(train("gpu", *settings, f"engine.type={engine}"), train("cpu", *settings), "bf16")


@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])
@pytest.mark.parametrize("level", ["true", "offloaded"])
def test_activation_checkpointing(train, monkeypatch, level, compiled):
    monkeypatch.setitem(activation_memory.TILE, GPU, 32)
    settings = [f"trainer.activation_checkpointing={level}", f"engine.compile={compiled}"]
    assert_same_steps(train("gpu", *LORA, *settings), train("cpu", *LORA))


@pytest.mark.parametrize(("trainer", "precision"), [("chord", "fp32"), ("sft", "bf16"), ("sft", "fp16")])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(train, project, family, trainer, precision):
    project.recipe["base_model"] = str(save_model(FAMILIES[family](), project.folder / family))
    settings = [*LORA, *TRAINERS[trainer]]
    found = train(
        "gpu", *settings, f"trainer.precision={precision}", *["engine.attention=sdpa"] * (precision != "bf16")
    )
    assert_same_steps(found, train("cpu", *settings), precision)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_images(train, project, family):
    vision.save_vlm(family, project.folder / family)
    project.recipe["base_model"] = f"./{family}"
    vision.write_rows(project.folder)
    data = "data={train: images.jsonl, images: images, prompt: '{prompt}', completion: '{answer}'}"
    settings = [data, "trainer.train_vision=tower", "engine.attention=sdpa"]  # their heads are too narrow for Flex
    assert_same_steps(*(train(device, *settings) for device in ("gpu", "cpu")))
