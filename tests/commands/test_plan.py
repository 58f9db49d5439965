"""`ftcli plan`, for GPUs that are not here."""

import json

import pytest
from conftest import ftcli
from toys import tiny_config
from transformers import AutoConfig

from tests.memory.test_memory import EIGHT_B

SEVENTY_B = EIGHT_B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
SEVENTY_B |= {"num_attention_heads": 64}


def planned(project, shape, *arguments):
    """The model is a config alone, and the data is not here."""
    tiny_config(**shape).save_pretrained("large")
    project.recipe |= {"base_model": "./large", "trainer": {"batch_size": 32, "max_steps": 100}}
    project.recipe["data"]["train"] = "elsewhere.jsonl"
    return json.loads(project.run("plan", "--json", *arguments).stdout)


def test_time_and_cost_follow_the_operations_of_a_step(project):
    found = planned(project, EIGHT_B, "--gpu=h100", "--gpus=8", "--length=1024", "--price=2.5")
    assert found["overrides"] == ["engine={type: fsdp}"] and found["too_large"][0]["total"] > 80e9
    memory = found["memory"]
    assert (memory["precision"], memory["optimizer"], memory["activation_checkpointing"]) == (
        "bf16",
        8_030_261_248,
        False,
    )
    operations = 32 * 1024 * (6 * (8_030_261_248 - 128256 * 4096) + 7 * 1024 * 32 * 4096)
    assert found["step_seconds"] == pytest.approx([operations / (8 * 989e12 * share) for share in (0.45, 0.25)], 1e-3)
    assert found["cost"] == pytest.approx([seconds * 100 / 3600 * 8 * 2.5 for seconds in found["step_seconds"]])
    raced = planned(project, EIGHT_B, "--gpu=h100", "--gpus=8", "--length=1024", "optimizer.learning_rate=auto")
    assert raced["hours"] == pytest.approx([found["hours"][0], 1.45 * found["hours"][1]])


def test_offloading_shows_the_hosts_memory_and_its_time(project):
    request = [SEVENTY_B, "--gpu=h100", "--gpus=8", "--length=512", "engine={type: fsdp, offload: all}"]
    found = planned(project, *request)
    state = 16 * 70_553_706_496  # fp32 weights, their gradients, and AdamW's two moments
    assert found["fits"] and found["memory"]["host"] == pytest.approx(state)
    copied, updated = 3 * state / 4 / 8, 7 * state / 4  # by each GPU in its one pass, and by the CPUs
    assert found["offload_seconds"][0] == pytest.approx(copied / (0.8 * 64e9) + updated / 100e9)
    assert found["step_seconds"][0] > found["offload_seconds"][0]
    assert "Fits if each machine has 1,128.9 GB of CPU memory" in project.run("plan", *request[1:]).stdout
    short = planned(project, *request, "--host-memory=1TB")
    assert not short["fits"] and "each has 1,000.0 GB" in short["advice"]


@pytest.mark.slow
def test_the_engines_keys_change_what_a_device_holds(project):
    def memory(engine):
        found = planned(project, EIGHT_B, "--gpu=b200", "--gpus=16", "--length=4096", f"engine={engine}")
        return found["memory"]

    plain = memory("{type: fsdp}")
    assert memory("{type: fsdp, shard_over: 8}")["optimizer"] == 2 * plain["optimizer"]
    assert memory("{type: fsdp, offload: all}")["optimizer"] == 0
    assert memory("{type: fsdp, sequence_parallel: 2}")["activations"] < 0.6 * plain["activations"]


@pytest.mark.slow
def test_a_quantised_70b_model_fits_two_48_gb_cards_and_not_two_of_24(project):
    qlora = ["--gpus=2", "--length=4096", "adapter.r=16", "base_model.quantization=nf4", "engine.type=fsdp"]
    found = planned(project, SEVENTY_B, "--gpu=l40s", *qlora)
    assert found["fits"] and not found["overrides"]
    assert not planned(project, SEVENTY_B, "--gpu=l4", *qlora)["fits"]  # it is loaded whole first


GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
QWEN3_30B = {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32}
QWEN3_30B |= {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("family", "shape", "flags", "weights"),
    [
        ("gpt_oss", GPT_OSS_20B, "--gpu-memory=16GiB base_model.quantize_embeddings=true", 13.77e9 - 1.09e9),
        ("qwen3_moe", QWEN3_30B | {"num_experts_per_tok": 8}, "--gpu=rtx4090 base_model.quantization=nf4", 17.2e9),
        ("llama", EIGHT_B, "--gpu=h100 adapter=null", 16.1e9),
    ],
    ids=["gpt-oss-20b", "Qwen3-30B-A3B", "8B, every weight"],
)
@pytest.mark.slow_after(1)
def test_todays_large_models_fit_one_gpu(tmp_path, family, shape, flags, weights):
    config = AutoConfig.for_model(family, **shape)
    if family == "gpt_oss":  # whose published files take 13.8 GB
        config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    config.save_pretrained(tmp_path)
    found = json.loads(ftcli("plan", tmp_path, "--json", "--length=2048", *flags.split()).stdout)
    assert found["fits"] and not found["overrides"] and found["memory"]["compact"] == (family == "llama")
    assert found["memory"]["weights"] == pytest.approx(weights, 0.01)


@pytest.mark.slow
def test_longer_rows_get_tiles_and_then_offloading(project):
    shape = EIGHT_B | {"max_position_embeddings": 131072}
    plans = [planned(project, shape, "--gpu=h100", f"--length={n}", "adapter.r=16") for n in (32768, 60000, 131072)]
    assert [one["overrides"] for one in plans] == [[], [], []]
    found = [(one["memory"]["tiled"], one["memory"]["offloaded"]) for one in plans]
    assert (found[0], found[2]) == ((False, False), (True, True)) and found[1][0]


def test_with_data_it_counts_the_runs_steps_and_says_that_it_estimates(project):
    said = project.run("plan", "--gpu", "T4", "--price", "1").stdout
    assert "not measured" in said and "in fp32" in said and "not estimated" in said
    said = project.run("plan", "--gpu", "t4", "--price", "1", "trainer.precision=auto").stdout
    assert "in fp16" in said and f"The run's {project.report()['steps']} steps" in said and "Cost:" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --gpu h1000", "Write one of t4"),
        ("plan --gpu h100 --gpus 0", "at least 1 GPU"),
        ("plan --gpu h100 --price -1", "--price is negative"),
        ("plan --gpu h100 --length 513", "Write 512 or less"),
        ("plan --gpu h100 --length 1000000000000", "more than the model takes"),
        ("plan --gpu h100 --host-memory much", "is not a size"),
        ("plan --gpu t4 trainer.precision=bf16", "no bf16"),
        ("plan --gpu h100 --gpus 6 engine.sequence_parallel=4", "does not divide"),
        ("train engine.sequence_parallel=2", "does not divide the number of processes, 1"),
        ("validate engine.type=fsdp engine.processes=6 engine.shard_over=4", "does not divide"),
        ("validate engine.type=fsdp engine.offload=optimizer", "all or nothing"),
    ],
)
def test_what_cannot_be_planned_or_run_is_refused(project, arguments, message):
    assert message in project.run(*arguments.split(), status=2).stderr


def test_the_override_keeps_the_engine_keys_that_were_planned_with(project):
    found = planned(project, EIGHT_B, "--gpu=h100", "--gpus=8", "--length=256", "engine.device_memory=60GB")
    assert found["overrides"] == ["engine={type: fsdp, device_memory: 60GB}"]
