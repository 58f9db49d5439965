"""The memory estimate, the knobs that are chosen from it, and running out."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import JUDGED, REWARDS
from safetensors.torch import load_file
from toys import assert_same_tensors, example, save_model, tiny_config, tiny_model, toy_tokenizer

from ftcli import Observer
from ftcli.build import runner as runner_builder
from ftcli.build.data import prepare
from ftcli.commands import preprocess
from ftcli.data.packing import Packer
from ftcli.forward import activation_memory
from ftcli.forward.scorer import Scorer
from ftcli.generation import local
from ftcli.memory.activations import Activations
from ftcli.memory.parameter_count import count_parameters
from ftcli.memory.workload import heavy_steps, loads
from ftcli.model.base import ModelInfo
from ftcli.model.scratch import Scratch
from ftcli.recipe.load import load_recipe
from ftcli.recipe.models import BaseModel, Lora
from ftcli.recipe.values import size_in_bytes
from tests.forward.test_families import checked, with_lora
from tests.runs.test_resume import result, saved_steps, unbroken

WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
EIGHT_B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
EIGHT_B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "max_position_embeddings": 8192}


def kept_by_autograd(scorer, batch):
    own, sizes = {p.untyped_storage().data_ptr() for p in scorer.parameters()}, {}

    def pack(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in own:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        scores = scorer(batch)
    assert scores.log_probs.requires_grad
    return sum(sizes.values())


@pytest.mark.parametrize(
    ("family", "adapter", "dtype"),
    [
        *((family, adapter, torch.float32) for family in ("llama", "qwen3", "gpt2") for adapter in (None, Lora(r=4))),
        *(("llama", adapter, torch.bfloat16) for adapter in (None, Lora(r=4))),
        ("llama", Lora(r=4, dora=True), torch.float32),
        *(("llama", Lora(r=4, dropout=0.1), dtype) for dtype in (torch.float32, torch.bfloat16)),
        *((family, None, torch.float32) for family in ("phi3", "gpt_neox", "gemma2", "olmo2", "mixtral", "qwen2_moe")),
    ],
)
@pytest.mark.slow_after(1)
def test_a_layers_activations_are_within_a_quarter_of_what_autograd_keeps(family, adapter, dtype):
    rows = [example([5] * 150 + [number] * 200) for number in range(6, 9)]
    changes = WIDE | {"n_inner": 384, "moe_intermediate_size": 96 if "moe" in family else None, "sliding_window": 400}
    kept = []
    for layers in (2, 4):
        types = {"layer_types": ["full_attention"] * layers}
        model = tiny_model(family, num_hidden_layers=layers, **changes, **types)
        model = with_lora(model.to(dtype), dora=adapter.dora, dropout=adapter.dropout) if adapter else model
        scorer = checked(model, dtype)[0]
        model.train(bool(adapter and adapter.dropout))
        kept.append(kept_by_autograd(scorer, Packer("tree", 9999).batch(rows)))
    counts = count_parameters(ModelInfo(BaseModel(name="toy"), model.config, None, None), adapter)
    (load,) = loads([rows], Packer("tree", 9999), 1, None)
    assert Activations(counts, dtype.itemsize, on_cpu=True).layer(load) == pytest.approx((kept[1] - kept[0]) / 2, 0.25)


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer.type=adamw",
        "optimizer.type=muon",
        "optimizer.type=adamw_8bit",
        "optimizer.type=sgd optimizer.momentum=0.9",
        "adapter.modules_to_save=[norm] optimizer.type=muon",
        "adapter.r=4 base_model.quantization=nf4",
        "adapter.r=4 base_model.quantization=int8",
    ],
)
@pytest.mark.slow_after(2)
def test_weights_gradients_and_optimizer_state_are_what_the_run_holds(project, monkeypatch, overrides):
    engines, make = [], runner_builder.build_engine
    monkeypatch.setattr(runner_builder, "build_engine", lambda *given: engines.append(make(*given)) or engines[0])
    project.recipe["base_model"] = str(save_model(tiny_model(**WIDE), project.folder / "base"))
    project.run("train", "trainer.max_steps=1", *overrides.split())
    (engine,), found = engines, project.state()["memory"]
    assert found["weights"] == pytest.approx(sum(t.nbytes for t in engine.scorer.model.parameters()), 0.02)
    assert found["gradients"] == sum(p.nbytes for p in engine.trained.values())
    state_bytes = sum(shard.values.nbytes for key, shard in engine.shards() if not key.startswith("weight/"))
    assert found["optimizer"] == pytest.approx(state_bytes, 0.01)
    assert project.report("trainer.max_steps=1", *overrides.split())["memory"] == found


@pytest.fixture
def large(project):
    """The shape of an 8B model, with no weights at all."""
    tiny_config(**EIGHT_B).save_pretrained("large")
    toy_tokenizer().save_pretrained("large")
    project.write_rows([{"text": f"{i}" + "xq" * 700, "category": "one"} for i in range(4)])
    project.recipe |= {"base_model": "large", "trainer": {"precision": "bf16"}}
    return project


@pytest.mark.slow
def test_an_8b_model_is_sized_from_its_config_for_each_engine(large):
    count, sharded = 8_030_261_248, ["engine={type: fsdp, processes: 8}"]
    alone, fsdp = large.report()["memory"], large.report(*sharded)["memory"]
    assert (alone["weights"], alone["gradients"], alone["optimizer"]) == (6 * count, 4 * count, 8 * count)
    assert fsdp["optimizer"] == count and count / 2 < fsdp["weights"] < count
    stages = [large.report(f"engine={{type: deepspeed, zero_stage: {n}, processes: 8}}")["memory"] for n in (1, 2, 3)]
    assert alone["total"] > stages[0]["total"] > stages[1]["total"] > stages[2]["total"] > fsdp["total"]


@pytest.mark.slow
def test_a_run_that_cannot_fit_stops_before_its_weights_are_read_and_its_advice_holds(large):
    said = large.run("train", "engine.device_memory=16GB", status=2).stderr
    assert "each has 16.0 GB" in said and "adapter.type=lora and base_model.quantization=nf4" in said
    assert any("quantization=nf4" in warning for warning in large.report("engine.device_memory=16GB")["warnings"])
    followed = large.report("engine.device_memory=16GB", "adapter.type=lora", "base_model.quantization=nf4")
    assert followed["memory"]["total"] < 16e9 and not any("GB" in warning for warning in followed["warnings"])


def test_on_a_gpu_the_plan_goes_by_the_memory_that_is_free(large, monkeypatch):
    def report(free, *overrides):
        answers = {
            "mem_get_info": (free - 10**9, 80 * 10**9),
            "memory_reserved": 3 * 10**9,
            "memory_allocated": 2 * 10**9,
        }
        answers["get_device_properties"] = SimpleNamespace(total_memory=80 * 10**9)
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
        return large.report("adapter.r=16", *overrides)

    monkeypatch.setattr(preprocess, "choose_device", lambda *_, **__: torch.device("cuda"))
    empty, shared = report(80 * 10**9)["memory"], report(24 * 10**9)["memory"]
    assert shared == report(80 * 10**9, "engine.device_memory=24GB")["memory"]
    assert shared["total"] < shared["capacity"] == 24e9 < empty["total"]
    assert any("has 10.0 GB free. Another 70.0 GB is in use" in warning for warning in report(10**10)["warnings"])


@pytest.mark.slow
def test_the_knobs_follow_the_memory_unless_they_are_set(large):
    large.write_rows([{"text": f"{i}" + "xq" * 40, "category": "one"} for i in range(32)])

    def knobs(size, *overrides):
        plan = large.report("adapter.r=16", f"engine.device_memory={size}GB", *overrides)["memory"]
        assert overrides or plan["total"] < size * 1e9
        return plan["micro_batch_tokens"], plan["activation_checkpointing"]

    assert [knobs(size) for size in (80, 22, 19)] == [(768, False), (384, False), (384, True)]
    assert knobs(19, "trainer.activation_checkpointing=false") == (192, False)
    assert knobs(23, "trainer.micro_batch_tokens=2000") == (2000, True)


def test_the_chosen_knobs_are_used_and_the_stored_recipe_keeps_auto(project, monkeypatch):
    project.write_rows([{"text": f"{i}" + "xq" * 100, "category": "one"} for i in range(4)])
    roomy, seen, forward = project.report()["memory"], [], Scorer.forward

    def spy(self, *work, **options):
        seen.append(self.model.model.layers[0].gradient_checkpointing)
        return forward(self, *work, **options)

    monkeypatch.setattr(Scorer, "forward", spy)
    said = project.run("train", f"engine.device_memory={roomy['total'] // 10**6 - 2}MB").stderr
    assert "with activation checkpointing" in said and all(seen)
    assert "activation_checkpointing: auto" in (project.output / "recipe.yaml").read_text()


def test_samples_and_consulted_models_are_counted(project, llama_folder):
    plain = project.report()["memory"]
    gkd = project.report(f"trainer={{type: gkd, teacher: {llama_folder}, sampling: {{max_new_tokens: 200}}}}")["memory"]
    assert gkd["weights"] == 2 * plain["weights"] and gkd["activations"] > 4 * plain["activations"]


@pytest.mark.slow
def test_grpos_reference_is_counted_in_fp32_when_every_weight_trains(large):
    grpo, count = "trainer={type: grpo, rewards: [length], precision: bf16}", 8_030_261_248
    without = large.report(grpo)["memory"]["weights"]
    assert large.report(grpo, "trainer.beta=0.1")["memory"]["weights"] == without + 4 * count


def test_gkd_is_planned_for_samples_after_a_conversations_last_turn(project, llama_folder):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "xq" * 100), ("assistant", "one")]
    project.write_rows([{"messages": [{"role": role, "content": text} for role, text in turns]}])
    project.recipe["data"] = {"train": "rows.jsonl"}
    project.recipe["trainer"] = {"type": "gkd", "teacher": str(llama_folder), "sampling": {"max_new_tokens": 50}}
    recipe = load_recipe(Path(project.save()))
    _, data = prepare(recipe, Observer())
    longest = max(len(one.sequences[0]) for step in heavy_steps(recipe, data) for one in step)
    assert longest == len(data.train[0].sequences[0]) - 3 + 50  # in place of the answer and its stop token


def test_sizes(project):
    assert [size_in_bytes(size) for size in ("24GB", "80 GiB", "0.5TB", "512MB")] == [24e9, 80 * 2**30, 5e11, 512e6]
    for wrong in ("24", "0GB"):
        assert "a size such as 24GB" in project.run("validate", f"engine.device_memory={wrong}", status=2).stderr


@pytest.fixture
def room(monkeypatch):
    """Makes a pass of more than so many tokens fail as the CPU's allocator does: in the backward pass if it has one."""

    def room(tokens):
        head = Scorer.head

        def limited(self, context, *more, **options):
            made, inputs = head(self, context, *more, **options), context.model_kwargs
            if not self.optimizations.is_verified:  # the self-check
                return made
            if inputs["input_ids"].numel() > tokens and made.inputs[0].requires_grad:
                made.inputs[0].register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
            elif inputs["input_ids"].numel() > tokens and "ftcli_tree" in inputs:
                torch.empty(1 << 60, dtype=torch.uint8)
            return made

        monkeypatch.setattr(Scorer, "head", limited)
        monkeypatch.setattr(local, "CACHE_BUDGETS", 1)

    return room


@pytest.mark.parametrize(
    "trainer",
    [
        "{type: sft}",
        "{type: kto}",
        "{type: grpo, rewards: [rewards.py:even], group_size: 2, beta: 0.1, sampling: {max_new_tokens: 4}}",
    ],
)
@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.slow_after(1)
def test_running_out_halves_the_micro_batch_and_changes_nothing(project, room, trainer, evaluates):
    (project.folder / "rewards.py").write_text(REWARDS)
    project.write_rows([row | {"completion": row["chosen"], "chosen": None, "rejected": None} for row in JUDGED])
    project.recipe["data"] = {
        "train": "rows.jsonl",
        **({"eval": "rows.jsonl", "on_overlap": "keep"} if evaluates else {}),
    }
    project.recipe["data"] |= {"prompt": "{prompt}", "completion": "{completion}"}
    settings = [f"trainer={trainer}", "trainer.batch_size=8", "trainer.precision=fp32"]
    settings.append("optimizer={type: sgd, learning_rate: 0.1}")
    expected = unbroken(project, *settings)[0]
    room(60)
    said = project.run("train", *settings).stderr
    assert "Out of memory: going on with micro-batches of" in said and "not enough memory to measure the drift" in said
    for key in ("loss", "grad_norm", "scored_tokens"):
        found = [line.get(key, 0) for line in result(project)[0]]
        assert found == pytest.approx([line.get(key, 0) for line in expected], rel=1e-5, abs=1e-6)
    assert_same_tensors(*(load_file(f"{run}/model/model.safetensors") for run in ("run", "unbroken")), 1e-6)


@pytest.mark.slow
def test_a_record_that_does_not_fit_alone_is_named_and_nothing_is_lost(project, room):
    project.write_rows([{"text": "Hi" if i != 5 else "xq" * 200, "category": f"{i}"} for i in range(8)])
    room(200)
    said = project.run("train", "data.shuffle=false", status=1).stderr
    assert "rows.jsonl:6 does not fit even alone, with 41" in said and saved_steps(project) == ["step-1"]


@pytest.mark.parametrize("level", ["tiled", "offloaded"])
def test_tiles_and_offloading_change_nothing(project, monkeypatch, level):
    monkeypatch.setitem(activation_memory.TILE, "cpu", 7)
    tiles, kept, recompute, copy = [], [], activation_memory.checkpoint, Scratch.copy
    monkeypatch.setattr(
        activation_memory, "checkpoint", lambda f, x, **k: tiles.append(x.shape[1]) or recompute(f, x, **k)
    )
    monkeypatch.setattr(Scratch, "copy", lambda self, x: kept.append(x.shape) or copy(self, x, in_memory_below=1))
    settings = ["adapter.r=2", "optimizer={type: sgd, learning_rate: 0.1}", "trainer.max_steps=2"]
    project.run("train", *settings, "output_dir=plain")
    project.run("train", *settings, f"trainer.activation_checkpointing={level}")
    assert max(tiles) == 7 and bool(kept) == (level == "offloaded")
    assert_same_tensors(*(load_file(f"{run}/model/adapter_model.safetensors") for run in ("run", "plain")), 1e-6)
