"""The schema's marks: what is masked where a recipe is stored or printed, and what a model card may show."""

import json

import pytest
import yaml

from ftcli.masking import masked
from ftcli.recipe.load import dump_recipe, flattened
from ftcli.recipe.privacy import masked_yaml, public_recipe, without_credentials, without_row_values
from ftcli.recipe.schema import Recipe

PAGE = "See https://ada@shop.example/search?q=shoes"
RECIPE = {
    "base_model": "/home/ada/models/base",
    "data": {
        "train": {"path": "https://ada:hunter2@files.example/x/rows.csv?sig=hunter2", "where": {"who": "private"}},
        "eval": 0.1,
        "system": PAGE,
        "tools": json.dumps([{"name": "open", "description": f"private. {PAGE}"}]),
        "map": {"label": {"1": "private"}},
    },
    "trainer": {
        "type": "grpo",
        "rewards": [
            {"type": "judge", "url": "https://private.example/v1?key=hunter2", "model": "big", "criteria": "private"},
            {"type": "regex", "pattern": "private", "weight": 2},
        ],
        "sampling": {"engine": "vllm", "gpus": [1], "server_arguments": ["--api-key", "hunter2", "--seed=1"]},
    },
    "evaluation": {"choices": ["private", "other"]},
}


@pytest.fixture
def recipe():
    return Recipe.model_validate(RECIPE)


def test_secrets_are_masked_and_nothing_else_is(recipe):
    before, after = (dump_recipe(one).splitlines() for one in (recipe, without_credentials(recipe)))
    assert [old != new for old, new in zip(before, after, strict=True)] == ["hunter2" in line for line in before]
    printed = masked_yaml(yaml.safe_dump(RECIPE | {"trainer": {}}, width=200))
    assert printed.count(PAGE) == 2 and "hunter2" not in printed + "".join(after)
    sent = flattened(without_row_values(recipe))
    assert "hunter2" not in str(sent) and (sent["data.train.where"], sent["data.system"]) == ({"who": "***"}, PAGE)


def test_a_card_shows_text_only_where_the_schema_allows_it(recipe):
    shown = public_recipe(recipe)
    assert not any(word in yaml.safe_dump(shown) for word in ("private", "hunter2", "/home", "files.example"))
    assert shown["data"]["train"] == {"path": "rows.csv", "where": "***"} and shown["data"]["system"] == PAGE
    assert shown["trainer"]["rewards"][1] == {"type": "regex", "pattern": "***", "weight": 2}
    assert (shown["base_model"], shown["data"]["eval"]) == ({"name": "base"}, {"hold_out": 0.1})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://key:se/cr+et@bucket/rows.csv", "s3://***@bucket/rows.csv"),
        ("http://host:8000/a@b.csv?raw=1", "http://host:8000/a@b.csv?raw=1"),
        ("hf://datasets/you/set@main/rows.csv", "hf://datasets/you/set@main/rows.csv"),
        ("vllm --hf-token=abc --max-num-batched-tokens 9", "vllm --hf-token=*** --max-num-batched-tokens 9"),
        ("serve --token abc --password=d --tokenizer e", "serve --token *** --password=*** --tokenizer e"),
    ],
)
def test_a_login_is_told_from_a_port_and_a_revision(text, expected):
    assert masked(text) == expected


def test_a_mistake_quotes_no_secret(project):
    said = project.run("validate", "--json", "trainer.seed=https://ada:hunter2@example.com", status=2)
    assert "example.com" in said.stderr and "hunter2" not in said.stderr + said.stdout
