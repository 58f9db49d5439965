"""A run that was trained on images, in the commands that use it."""

import json
import re
import shutil
from pathlib import Path

import pytest
from conftest import ftcli
from peft import PeftModel
from safetensors.torch import load_file
from toys import END, EOS
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image
from vision import FAMILIES, MORE_FAMILIES, ROWS, noise, save_vlm, stock_inputs, stock_loss, write_rows

from ftcli.data.formats.conversation import Conversation, Message, Part
from ftcli.data.images.file import ImageFile
from ftcli.model.vision import load_processor
from ftcli.recipe.models import BaseModel
from ftcli.serving.requests import Request


def trained(project, family, *overrides):
    base, processor = save_vlm(family, project.folder / "base")
    write_rows(project.folder)
    project.recipe |= {"base_model": "./base", "optimizer": {"learning_rate": 0.01}}
    project.recipe["data"] = {"train": "images.jsonl", "eval": "images.jsonl", "on_overlap": "keep", "images": "images"}
    project.recipe["data"] |= {"prompt": "{prompt}", "completion": "{answer}"}
    project.run("train", *overrides)
    return base, processor


def stock_answer(model, processor, inputs):
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=[END, EOS])[0]
    new = [token for token in ids[inputs["input_ids"].shape[1] :].tolist() if token not in (END, EOS)]
    return processor.tokenizer.decode([token for token in new if token < len(processor.tokenizer)])


def generated(*arguments):
    answers = json.loads(ftcli("generate", "run", *arguments, "--max-new-tokens", 6, "--json").stdout)["answers"]
    return [answer["generated"] for answer in answers]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES + MORE_FAMILIES)
def test_generate_answers_as_the_stock_model_does(project, family):
    _, processor = trained(project, family)
    model = AutoModelForImageTextToText.from_pretrained("run/model")
    expected = [stock_answer(model, processor, stock_inputs(processor, project.folder, row)) for row in ROWS]
    assert generated("--data", "images.jsonl") == expected
    assert generated("Where is my parcel?", "--image", "b.png") == expected[1:2]
    assert generated("<image>or<image>?", "--image", "c.png", "--image", "a.png") == expected[4:5]
    assert "gone.png does not exist" in ftcli("generate", "run", "Hi", "--image", "gone.png", status=2).output


@pytest.mark.slow
@pytest.mark.parametrize("train_on", ["images.jsonl", "text.jsonl"])
def test_a_chat_keeps_its_images_even_if_the_run_had_none(project, train_on):
    from ftcli import chat

    project.write_rows(ROWS[3:4], "text.jsonl")
    overrides = ["data.train=text.jsonl", "data.eval=null", "data.on_overlap=drop", "data.images=null"] * (
        train_on == "text.jsonl"
    )
    _, processor = trained(project, "qwen3_vl", *overrides)
    model = AutoModelForImageTextToText.from_pretrained("run/model")
    session = chat("run", sampling={"max_new_tokens": 6})
    messages = []
    shown = []
    for text, names in (("Hi", []), ("Where?", ["a.png"]), ("And one?", []), ("two", ["c.png"])):
        messages.append(
            {"role": "user", "content": [{"type": "image"}] * len(names) + [{"type": "text", "text": text}]}
        )
        shown += [str(project.folder / name) for name in names]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[prompt], images=shown or None, add_special_tokens=False, return_tensors="pt")
        answer = session.say(text, images=names)["generated"]
        assert answer == stock_answer(model, processor, inputs)
        messages.append({"role": "assistant", "content": answer})
    typed = ftcli("chat", "run", "--max-new-tokens", 6, stdin="/image a.png\nWhere?\n").stdout
    assert typed == ftcli("chat", "run", "--max-new-tokens", 6, "--image", "a.png", stdin="Where?\n").stdout
    assert typed != ftcli("chat", "run", "--max-new-tokens", 6, stdin="Where?\n").stdout


def test_evaluate_tells_rows_apart_by_their_images_and_the_report_shows_them(project):
    trained(project, "llava", "adapter.r=4")
    summary = json.loads(ftcli("evaluate", "run", "--json").stdout)
    assert summary["generated_rows"] == len(ROWS)
    assert summary["metrics"]["loss"]["tuned"]["value"] == pytest.approx(project.metrics("eval")[-1]["loss"], rel=1e-5)
    rows = [json.loads(line) for line in Path(summary["predictions"]).read_text().splitlines()]
    assert [Path(row["images"][0]).name for row in rows[:2]] == ["a.png", "b.png"] and "images" not in rows[3]
    Path("c.png").unlink()
    ftcli("report", "run")
    assert len(set(re.findall(r'<img src="(data:image/jpeg[^"]+)"', Path("run/report.html").read_text()))) == 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl", "adapter.r=4 trainer.train_vision=tower preprocessing.max_image_pixels=1024"),
        ("gemma3", "adapter.r=4 trainer.train_vision=tower"),
        ("llava", "adapter.r=4 trainer.train_vision=projector"),
        ("idefics3", "adapter.r=4 preprocessing.max_image_pixels=1024"),
        ("smolvlm", "adapter.r=4 trainer.train_vision=tower"),
        ("qwen3_5", "adapter.r=4 trainer.train_vision=projector"),
    ],
)
def test_the_adapter_and_its_export_give_the_runs_loss_with_their_own_processors(project, family, overrides):
    base, _ = trained(project, family, *overrides.split())
    result = json.loads(ftcli("export", "run", "--json").stdout)
    assert [proof["same_tokens"] for proof in result["proofs"]] == [proof["chats"] for proof in result["proofs"]]
    assert "processor" in result["proofs"][-1]["program"] and result["kept"] == pytest.approx(1, abs=1e-3)
    config = AutoConfig.from_pretrained("base")
    merged = AutoModelForImageTextToText.from_pretrained("run/export")
    for model, folder in ((PeftModel.from_pretrained(base, "run/model"), "run/model"), (merged, "run/export")):
        processor = load_processor(BaseModel(name=str(project.folder / folder)), config, "")
        loss = stock_loss(model, processor, project.folder).item()
        assert loss == pytest.approx(project.metrics("eval")[-1]["loss"], rel=1e-4)
    adapted = " ".join(load_file("run/model/adapter_model.safetensors"))
    assert bool(re.search(r"(visual|vision_\w+)\.\S*lora_A", adapted)) == ("tower" in overrides)
    assert bool(re.search("merger|projector|connector", adapted)) == ("train_vision" in overrides)


@pytest.mark.slow
def test_qlora_leaves_the_tower_whole_and_a_saved_adapter_goes_on_training_it(project):
    trained(project, "llava", "adapter.r=4", "base_model.quantization=nf4", "trainer.train_vision=tower")
    ftcli("export", "run")
    model = AutoModelForImageTextToText.from_pretrained("run/export")
    loss = stock_loss(model, AutoProcessor.from_pretrained("run/export"), project.folder).item()
    assert loss == pytest.approx(last := project.metrics("eval")[-1]["loss"], rel=1e-3)
    shutil.move("run/model", "adapter")
    said = project.run("train", "adapter.path=adapter", "base_model.quantization=nf4", "output_dir=again").output
    assert "The vision tower and the projector train" in said
    assert project.metrics("eval", Path("again"))[0]["loss"] == pytest.approx(last, rel=1e-4)


def test_an_export_that_would_lose_the_images_is_refused(project):
    trained(project, "llava")
    assert "no vision tower" in " ".join(ftcli("export", "run", "--format", "gguf", status=2).output.split())
    assert "have images" in ftcli("export", "run", "--bake-prompt", status=2).output


def test_a_server_is_sent_images_as_data_urls(project):
    noise(8, 8).save("a.png")
    message = Message("user", (Part("<image>", True, ImageFile(Path("a.png"), "a.png")), Part("What?")))
    image, text = Request.of(Conversation("", (message,)), {}).for_openai()["messages"][0]["content"]
    assert text == {"type": "text", "text": "What?"}
    assert load_image(image["image_url"]["url"]).tobytes() == noise(8, 8).tobytes()


@pytest.mark.slow
def test_a_templates_marker_needs_an_image_in_the_first_turn_alone(project):
    project.write_rows([ROWS[0] | {"prompt": "Where?"}], "asked.jsonl")
    trained(
        project,
        "llava",
        "data.train=asked.jsonl",
        "data.eval=null",
        "data.on_overlap=drop",
        "data.prompt=Look: <image>{prompt}",
    )
    assert "1 place for an image, and 0 images" in " ".join(ftcli("generate", "run", "Where?", status=2).output.split())
    assert ftcli("chat", "run", "--max-new-tokens", 2, stdin="/image a.png\nWhere?\nAnd?\n").stdout
