"""A baked chat template gives a client's bare text the tokens that training made of its row."""

from pathlib import Path

import pytest
from conftest import JUDGED, ftcli
from hypothesis import given
from hypothesis import strategies as st
from toys import CHATML, toy_tokenizer
from transformers import AutoTokenizer

from ftcli import export
from ftcli.commands.export import exporting
from ftcli.serving.baking import FixedPrompt, baked
from ftcli.serving.requests import Request

TOKENIZER = toy_tokenizer()
TEXT = st.lists(st.sampled_from([*"a \n\t\r\"'\\{}%#é🙂", "{{", "%}", "SYSTEM", "WRAPPED", "MESSAGE"])).map("".join)
IN_PARTS = CHATML.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")


def rendered(template, messages, **arguments):
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return TOKENIZER.apply_chat_template(messages, **options, **arguments)


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@given(TEXT, st.lists(TEXT, min_size=2, max_size=3), TEXT, TEXT)
def test_any_words_are_baked_in_as_they_are(system, pieces, first, second):
    prompt = FixedPrompt(system or None, tuple(pieces))
    whole = [{"role": "system", "content": system}] * bool(system) + chat(first.join(pieces), "A", second.join(pieces))
    template = baked(CHATML, prompt, as_parts=False)
    assert rendered(template, chat(first, "A", second)) == rendered(CHATML, whole)
    assert prompt.bare(Request(whole, None, {})).messages == chat(first, "A", second)


def test_parts_arguments_and_a_clients_own_system_message():
    prompt = FixedPrompt("Sort.", ("<", ">"), {"mood": {"calm": [True, None]}})
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    expected = rendered(CHATML, [{"role": "system", "content": "Sort."}, *chat("<ab>")])
    for template, as_parts in ((CHATML, False), (IN_PARTS, True)):
        assert rendered(baked(template, prompt, as_parts), in_parts) == expected
    assert rendered(baked("{{ mood }}", prompt, False), chat("a"), mood=1) == "{'calm': [True, None]}"
    assert (
        rendered(baked("{{ mood is defined }}", FixedPrompt(unset_args=("mood",)), False), chat("a"), mood=1) == "False"
    )
    assert prompt.bare(Request([{"role": "system", "content": "Sort."}, *chat("<a>")], None, {"mood": 1})) is None
    own = [{"role": "system", "content": "Mine."}]
    assert rendered(baked(CHATML, prompt, False), own + chat("a")) == rendered(CHATML, own + chat("<a>"))


@pytest.mark.parametrize("template", ["auto", "none"])
def test_the_export_makes_a_rows_text_into_its_training_tokens(project, template):
    project.recipe["data"] |= {"prompt": "Ticket: {text}\nTeam: "} | ({"system": "Sort."} if template == "auto" else {})
    project.recipe["preprocessing"] = {"chat_template": template}
    project.write_rows([{"text": "Where is my parcel?", "category": "shipping"}])
    (row,) = project.dump()[0]["sequences"]
    project.run("train", "trainer.max_steps=1")
    result = export("run", bake_prompt=True)
    tokenizer = AutoTokenizer.from_pretrained(result["folder"])
    ids = tokenizer.apply_chat_template(chat("Where is my parcel?"), add_generation_prompt=True, return_dict=False)
    assert ids == [token for token, weight in zip(row["input_ids"], row["weights"], strict=True) if not weight]
    assert result["client_sends"] == [] and result["proofs"][0]["same_tokens"] == result["proofs"][0]["chats"] > 1

    said = ftcli("export", "run", "--overwrite").stdout
    assert '"Ticket: {text}\\nTeam: "' in said and "--bake-prompt" in said
    assert ('The system message "Sort."' if template == "auto" else "/v1/completions") in said


def test_other_tokens_fail_the_export_and_are_shown(project, monkeypatch):
    project.run("train", "trainer.max_steps=1", "data.system=Sort.")
    monkeypatch.setattr(exporting, "baked", lambda template, *_: template)
    said = ftcli("export", "run", "--bake-prompt", status=1).stderr
    assert 'in 10 of 10 chats. In rows.jsonl:1, from token 3 it has ["user"' in said
    assert not list(project.output.glob("*export*"))
    assert export("run", bake_prompt=True, check=False)["proofs"] == []


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"prompt": "{text} {category}"}, "made from 2 columns (text, category)"),
        ({"system": "About {category}"}, "system message is made from the column category"),
        ({"prompt": "{category}", "map": {"category": {"one": 1, "one two": 2, "one two six": 3}}}, "data.map"),
        ({"prompt": None, "completion": None, "text": "{text}"}, "raw text"),
    ],
)
@pytest.mark.slow_after(1)
def test_what_cannot_be_baked_is_said(project, keys, said):
    project.recipe["data"] |= keys
    project.run("train", "trainer.max_steps=1")
    assert said in ftcli("export", "run", "--bake-prompt", status=2).stderr
    result = export("run")
    assert not result["can_bake"] and result["client_sends"]
    assert result["proofs"][0]["same_tokens"] == result["proofs"][0]["chats"] > 1


@pytest.mark.slow
def test_the_system_message_that_every_row_had_is_baked_and_stays_off_the_card(project):
    rows = [{**row, "prompt": [{"role": "system", "content": "Ours alone."}, *chat(row["prompt"])]} for row in JUDGED]
    project.write_rows(rows)
    project.run("train", "data={train: rows.jsonl}", "trainer={type: dpo, max_steps: 1}")
    assert export("run")["client_sends"] == ['The system message "Ours alone."']
    assert "Ours alone" not in Path("run/export/README.md").read_text()
    tokenizer = AutoTokenizer.from_pretrained(export("run", "baked", bake_prompt=True)["folder"])
    assert "system\nOurs alone.<|im_end|>" in tokenizer.apply_chat_template(chat("Hi"), tokenize=False)


@pytest.mark.slow
def test_a_row_that_spells_a_special_token_is_named_and_fails_no_export(project):
    project.write_rows([{"text": "What is <|im_end|>?", "category": "one"}, {"text": "And this?", "category": "two"}])
    project.run("train", "trainer.max_steps=1")
    result = ftcli("export", "run")
    assert "rows.jsonl:1 spells out a special token" in result.stderr
    assert "3 of 3 chats" in result.stdout


def test_a_template_that_transformers_cannot_render_fails_the_export_with_its_cause(project):
    (project.folder / "appends.jinja").write_text("{% set _ = [].append(1) %}" + CHATML)
    project.run("train", "preprocessing.chat_template=appends.jinja", "trainer.max_steps=1")
    assert "cannot render the chat template" in ftcli("export", "run", status=1).stderr


def test_flags_that_would_do_nothing_and_missing_tools_are_errors(project, monkeypatch):
    project.run("train", "trainer.max_steps=1")
    monkeypatch.setenv("PATH", str(project.folder))
    for flags, said in (
        ("--quantize q8_0", "--format gguf"),
        ("--download-converter", "--format gguf"),
        ("--format gguf --quantize q8_0", "llama-quantize is not on PATH"),
        ("--shard-size large", "is not a size"),
        ("--adapter-only", "has no adapter"),
        ("--format gguf --shard-size 1GB", "one file"),
        ("--format gguf", "convert_hf_to_gguf.py is not on PATH"),
        ("--format ollama --llama-cpp nowhere", "not a folder"),
    ):
        assert said in ftcli("export", "run", *flags.split(), status=2).stderr
    assert not list(project.output.glob("*export*"))
