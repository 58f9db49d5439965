"""An exported folder, in stock transformers, is the model that was in memory at the end of training."""

import json
import subprocess
import sys

import pytest
import torch
from conftest import JUDGED, ftcli
from safetensors.torch import load_file
from toys import CHATML, END, EOS, multimodal, save_model, tiny_model, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from ftcli import export
from ftcli.build import runner as runner_builder
from ftcli.commands.export import weights

IDS = torch.tensor([[0, 2, 50, 60, 70, END, 2, 80, 90, EOS, 100]])
TIED, WIDE = {"tie_word_embeddings": True}, {"hidden_size": 64, "intermediate_size": 128}
NEW = "preprocessing.new_special_tokens=[parcel]"
FULL = {"vocab_size": len(toy_tokenizer())}
CASES = {
    "full": ("llama", TIED, ""),
    "lora": ("llama", {}, "adapter.r=4"),
    "dora, rslora": ("qwen3", TIED, "adapter.dora=true adapter.rslora=true"),
    "nf4": ("llama", WIDE, "adapter.r=4 base_model.quantization=nf4"),
    "nf4, dora, gpt2": ("gpt2", WIDE, "adapter.dora=true base_model.quantization=nf4"),
    "int8": ("llama", WIDE | TIED, "adapter.r=4 base_model.quantization=int8"),
    "on a tied head": ("llama", TIED, "adapter.target_modules=[v_proj,lm_head]"),
    "on a tied embedding": ("llama", TIED, "adapter.target_modules=[v_proj,embed_tokens]"),
    "on both tied ends": ("llama", TIED, "adapter.target_modules=[lm_head,embed_tokens]"),
    "saved modules": ("llama", TIED, "adapter.modules_to_save=[lm_head,norm]"),
    "new tokens, tied": ("llama", TIED | FULL, f"adapter.r=4 {NEW}"),
    "new tokens, untied": ("llama", FULL, f"adapter.r=4 {NEW}"),
    "new tokens, full": ("llama", FULL, NEW),
    "experts": ("qwen3_moe", {}, "adapter.r=4"),
    "multimodal": ("gemma3", {}, "adapter.r=4"),
}
STAY_TIED = {"full", "dora, rslora", "nf4, dora, gpt2", "int8", "saved modules", "new tokens, tied", "multimodal"}


@pytest.fixture
def trained(project, monkeypatch):
    """Trains, and gives the model as training left it."""
    engines, make = [], runner_builder.build_engine
    monkeypatch.setattr(runner_builder, "build_engine", lambda *given: engines.append(make(*given)) or engines[-1])

    def trained(model, *overrides, tokenizer=None):
        project.recipe["base_model"] = str(save_model(model, project.folder / "base", tokenizer))
        project.run("train", "trainer.max_steps=3", "optimizer={schedule: constant, learning_rate: 1e-2}", *overrides)
        return engines[-1].scorer.eval().stock_model()

    return trained


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_after(2)
def test_the_model_and_its_checkpoint_export_to_the_live_logits(trained, name):
    family, changes, overrides = CASES[name]
    live = trained(multimodal(family) if family == "gemma3" else tiny_model(family, **changes), *overrides.split())
    ids = torch.cat([IDS, torch.tensor([[len(toy_tokenizer())]])], 1) if NEW in overrides else IDS
    for source, folder in (("run", None), ("run/checkpoints/step-3", "early")):
        result = export(source, folder)
        auto = AutoModelForImageTextToText if family == "gemma3" else AutoModelForCausalLM
        model, report = auto.from_pretrained(result["folder"], output_loading_info=True)
        assert not any(report.values()) and (result["step"], result["dtype"]) == (3, "fp32")
        assert (model(input_ids=ids).logits - live(input_ids=ids).logits).abs().max() < 1e-4
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name in STAY_TIED)
        assert not hasattr(model.config, "quantization_config") and not hasattr(model, "peft_config")


@pytest.mark.slow
def test_in_a_new_process_it_has_the_template_and_stops_by_itself(project, trained):
    (project.folder / "chat.jinja").write_text(CHATML)
    project.write_rows([{"text": "Hi", "category": "billing"}])
    overrides = ["preprocessing.chat_template=chat.jinja", "adapter.r=8", "trainer.max_steps=40"]
    live = trained(tiny_model(eos_token_id=EOS), *overrides, tokenizer=toy_tokenizer(template=None))
    ftcli("export", "run", "-o", "served")
    code = f"""
import json, sys, torch
sys.modules["peft"] = sys.modules["ftcli"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("served"), AutoTokenizer.from_pretrained("served")
ids = tokenizer.apply_chat_template([dict(role="user", content="Hi")], add_generation_prompt=True, return_tensors="pt")
said = tokenizer.decode(model.generate(**ids, max_new_tokens=50)[0, ids["input_ids"].shape[1]:])
print(json.dumps([said, tokenizer.eos_token, model.config.eos_token_id, model(torch.{IDS!r}).logits.tolist()]))
"""
    said, eos, stops, logits = json.loads(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE).stdout)
    assert (said, eos, stops) == ("billing<|im_end|>", "<|im_end|>", [END, EOS])
    assert (torch.tensor(logits) - live(input_ids=IDS).logits).abs().max() < 1e-4
    assert (
        "A merged LoRA fine-tune" in (card := (project.folder / "served/README.md").read_text()) and "peft" not in card
    )


@pytest.mark.slow
def test_a_reward_model_exports_from_a_checkpoint(project, trained):
    project.write_rows(JUDGED)
    live = trained(tiny_model(), "data={train: rows.jsonl}", "trainer.type=reward", "adapter.r=4")
    for source in ("run", "run/checkpoints/step-3"):
        model = AutoModelForSequenceClassification.from_pretrained(export(source, overwrite=True)["folder"])
        assert model(IDS).logits.item() == pytest.approx(live.score(live.model(IDS)[0])[0, -1].item(), abs=1e-4)


@pytest.mark.slow
def test_the_dtype_is_chosen_and_a_wrong_merge_is_not_saved(project, trained, monkeypatch):
    trained(tiny_model().bfloat16(), "adapter.r=4", "trainer.precision=bf16")
    for asked, dtype in (("auto", torch.bfloat16), ("fp16", torch.float16)):
        assert 0 < export("run", asked, dtype=asked)["difference"] < 0.5
        assert {tensor.dtype for tensor in load_file(f"{asked}/model.safetensors").values()} == {dtype}
    monkeypatch.setattr(weights, "lora_layers", lambda block: [])
    monkeypatch.setattr(weights, "folded", lambda adapter, later: adapter.unload())
    assert "was not saved" in ftcli("export", "run", "--dtype", "fp32", status=1).stderr
    assert not list(project.output.glob("export*"))


@pytest.mark.slow
def test_nothing_of_the_users_or_the_runs_is_replaced(project, trained):
    trained(tiny_model(), "adapter.r=4")
    (project.folder / "mine").mkdir()
    (project.folder / "mine/notes.txt").write_text("mine")
    for folder in ("mine", "rows.jsonl", "base", "run", "run/model", "run/checkpoints/new", "."):
        ftcli("export", "run", "-o", folder, "--overwrite", status=2)
    ftcli("export", "run")
    assert "--overwrite" in ftcli("export", "run", status=2).stderr
    ftcli("export", "run", "--overwrite")
    assert (project.folder / "mine/notes.txt").read_text() == "mine"
    (project.output / "export/mine.gguf").write_text("mine")
    assert "also holds mine.gguf" in ftcli("export", "run", "--overwrite", status=2).stderr
    project.run("train", "output_dir=other")
    assert (
        "overlaps a run's folder or a model that the run needs"
        in ftcli("export", "run", "-o", "other/model", "--overwrite", status=2).stderr
    )
    (project.folder / "mine").rename("disk.partial")
    (project.folder / "disk").mkdir()
    (project.folder / "link").symlink_to("disk")
    ftcli("export", "run", "-o", "link")
    assert (project.folder / "disk/config.json").is_file() and (project.folder / "disk.partial/notes.txt").is_file()
