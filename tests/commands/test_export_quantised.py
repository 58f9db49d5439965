"""Exports in compressed-tensors' formats, as that library reads them, and merges of adapters, as peft makes them."""

import json

import pytest
import torch
from conftest import ROWS, Project, ftcli
from families import shrunk_model
from peft import PeftModel
from safetensors.torch import load_file
from toys import assert_same_tensors, save_model, tiny_model
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from ftcli import export
from ftcli.model.base import config_alone
from ftcli.model.loading import load_model
from ftcli.recipe.models import BaseModel

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64, "mlp_only_layers": []}
TRAIN = ["trainer.max_steps=3", "optimizer.learning_rate=0.02", "data.eval=3", "evaluation.max_new_tokens=2"]


@pytest.mark.parametrize(
    ("served", "is_trained_for", "family", "adapter"),
    [
        ("int4", True, "qwen3_moe", "{r: 2, experts: true}"),
        ("fp8", False, "llama", "{r: 2}"),
        ("fp8", True, "qwen3_moe", "null"),
        ("int4", False, "llama", "null"),
    ],
)
@pytest.mark.slow_after(2)
def test_the_library_reads_the_weights_that_were_scored(project, served, is_trained_for, family, adapter):
    model = tiny_model(family, **SHAPE, **(EXPERTS if family == "qwen3_moe" else {}))
    project.recipe["base_model"] = str(save_model(model, project.folder / "base"))
    project.run("train", *TRAIN, f"adapter={adapter}", f"trainer.quantize_for={served if is_trained_for else 'null'}")
    result = export("run", quantize=None if is_trained_for else served.upper())
    assert result["quantization"] == served
    stored = load_file("run/export/model.safetensors")
    codes = [name for name, tensor in stored.items() if tensor.dtype in (torch.int32, torch.float8_e4m3fn)]
    assert len(codes) == sum("_proj" in name for name in load_file("base/model.safetensors"))

    unpacking = CompressedTensorsConfig(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained("run/export", quantization_config=unpacking).state_dict()
    ours = load_model(config_alone(BaseModel(name=str(project.output / "export"))), torch.float32).state_dict()
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, rtol=0, atol=0)
    (scores,) = result["scores"]
    loss = scores["metrics"]["loss"]
    assert scores["rows"] == 3 and not (project.output / "evaluations").exists()
    assert loss["run"]["value"] == pytest.approx(project.metrics("eval")[-1]["loss"], 1e-5)
    assert (loss["export"]["value"] == pytest.approx(loss["run"]["value"], 1e-5)) == is_trained_for
    assert loss["export"]["value"] == pytest.approx(loss["run"]["value"], 0.1)
    assert "| Metric | Run | Export |" in (project.output / "export/README.md").read_text()


@pytest.mark.slow
def test_a_multimodal_export_loads_as_its_text_part_too(project):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "linear_value_head_dim": 16}
    save_model(shrunk_model("qwen3_5_moe", hidden_size=64, head_dim=32, **sizes), project.folder / "base")
    project.run("train", "base_model=base", "adapter.r=2", "trainer.max_steps=1")
    export("run", quantize="int4", check=False)
    _, report = AutoModelForCausalLM.from_pretrained("run/export", output_loading_info=True)
    assert not report["missing_keys"]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Two adapters of one base, each with its own rows."""
    folder = tmp_path_factory.mktemp("two")
    project = Project(folder, save_model(tiny_model(**SHAPE), folder / "base"))
    project.write_rows([row | {"category": "seven"} for row in ROWS[:5]], "other.jsonl")
    project.run("train", *TRAIN, "adapter.r=2", f"output_dir={folder}/a")
    other = [f"data.train={folder}/other.jsonl", "data.eval=2"]
    project.run("train", *TRAIN, *other, "adapter={r: 3, target_modules: [v_proj, up_proj]}", f"output_dir={folder}/b")
    return project


@pytest.mark.parametrize(("method", "in_peft"), [("linear", "cat"), ("ties", "ties_svd")])
def test_a_merge_is_pefts_and_is_scored_on_each_runs_rows(two, tmp_path, method, in_peft):
    a, b = two.folder / "a", two.folder / "b"
    density = {"density": 0.3, "svd_rank": 64} if method == "ties" else {}
    result = export(
        a, tmp_path, merge=b, merge_method=method, merge_weights=[1, 0.5], merge_density=density.get("density")
    )
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(two.folder / "base"), a / "model", "a")
    model.load_adapter(b / "model", "b")
    model.add_weighted_adapter(["a", "b"], [1, 0.5], "both", in_peft, **density)
    model.set_adapter("both")
    start = load_file(two.folder / "base/model.safetensors")
    merged = load_file(tmp_path / "model.safetensors")
    expected = model.merge_and_unload(adapter_names=["both"]).state_dict()
    names = [name for name in start if method == "linear" or name.endswith(("v_proj.weight", "up_proj.weight"))]
    assert_same_tensors(*({name: side[name] - start[name] for name in names} for side in (merged, expected)), 1e-4)
    assert [(scores["run"], scores["rows"]) for scores in result["scores"]] == [(str(a), 3), (str(b), 2)]
    card = (tmp_path / "README.md").read_text()
    assert "`other.jsonl` at weight 0.5" in card and "## Evaluation" not in card and str(two.folder) not in card


def test_dare_drops_entries_and_keeps_the_mean(two, tmp_path):
    start = load_file(two.folder / "base/model.safetensors")
    moved = {}
    for method in ("linear", "dare"):
        flags = ["--merge-method", method, "--merge-weight=1", "--merge-weight=0", "--no-check"]
        ftcli("export", two.folder / "a", "--merge", two.folder / "b", *flags, "-o", tmp_path / method)
        merged = load_file(tmp_path / method / "model.safetensors")
        moved[method] = torch.cat([(merged[name] - start[name]).flatten() for name in start if "_proj" in name])
    is_kept = moved["dare"] != 0
    assert is_kept.float().mean() == pytest.approx(0.5, abs=0.02)
    torch.testing.assert_close(moved["dare"][is_kept], 2 * moved["linear"][is_kept], atol=1e-6, rtol=1e-4)


def test_flags_that_cannot_be_met_are_refused(two, tmp_path, llama_folder):
    for name, change in (("dora", "adapter.dora=true"), ("other", f"base_model={llama_folder}")):
        two.run("train", "trainer.max_steps=1", "adapter.r=2", change, f"output_dir={tmp_path / name}")
    b = f"--merge={two.folder / 'b'}"
    for flags, said in [
        (["--quantize=q4_0"], "Write int4 or fp8"),
        (["--quantize=fp8", "--format=gguf"], "is for vLLM"),
        (["--score-rows=5"], "quantised or merged"),
        (["--merge-method=ties"], "is for merging"),
        ([b, "--merge-weight=1"], "there are 2 runs"),
        ([b, "--merge-density=0.2"], "no effect on the linear method, which keeps every entry"),
        ([b, "--merge-method=ties", "--merge-density=1"], "between 0 and 1"),
        ([b, b], "is given twice"),
        ([b, "--adapter-only"], "is a whole model"),
        ([f"--merge={tmp_path / 'other'}"], "has another base model"),
        ([f"--merge={tmp_path / 'dora'}"], "is DoRA"),
    ]:
        assert said in ftcli("export", two.folder / "a", "-o", tmp_path / "out", *flags, status=2).stderr
        assert not (tmp_path / "out").exists()
    assert "--output" in json.loads(ftcli("export", two.folder / "a", b, "--json", status=2).stdout)["error"]
