"""Reading a recipe, and what is said about a wrong one."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from ftcli.data.checks import check_files
from ftcli.recipe import foreign, keys
from ftcli.recipe.document import RecipeError
from ftcli.recipe.keys import reference
from ftcli.recipe.load import dump_recipe, load_recipe

HEAD = 'base_model: owner/model\ndata:\n  train: rows.csv\n  prompt: "{text}"\n  completion: "{category}"\n'


class EditorLoader(yaml.SafeLoader):
    """Editors read YAML 1.2, where 1e-3 is a number."""


EditorLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-?\d+$"), list("0123456789"))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "rows.csv").write_text("text,category\nq,a\n")

    def load(text, *overrides):
        (tmp_path / "in" / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(Path("in/r.yaml"), overrides, [check_files])

    return load


@pytest.fixture
def problems(load):
    def problems(text, *overrides):
        with pytest.raises(RecipeError) as error:
            load(text, *overrides)
        return [(p.line, ".".join(p.key), f"{p.message} | {p.suggestion}") for p in error.value.problems]

    return problems


def test_a_wrong_type_does_not_hide_its_sections_other_mistakes(problems):
    found = problems(HEAD + "optimizer:\n  learning_rte: 1e-4\n  type: adam_w\ncutoff_len: 512\n")
    assert [(line, key, text.split()[-1]) for line, key, text in found] == [
        (7, "optimizer.learning_rte", "learning_rate?"),
        (8, "optimizer.type", "adamw?"),
        (9, "cutoff_len", "preprocessing.global_max_sequence_length?"),
    ]


def test_mistakes_of_every_kind_come_at_once(problems):
    text = HEAD.replace("base_model", "model_name_or_path").replace("{text}", "{txt}").replace("category", "label")
    found = problems(text + "trainer:\n  epochs: 1\n  epochs: 2\n  eval_every: 5\n  batch_size: 0\n", "optimizer.lr=1")
    assert [(line, key) for line, key, _ in found] == [
        (1, "model_name_or_path"),
        (4, "data.prompt"),
        (5, "data.completion"),
        (8, "trainer.epochs"),
        (9, "trainer.eval_every"),
        (10, "trainer.batch_size"),
        (None, "optimizer.lr"),
    ]


@pytest.mark.parametrize(
    ("tail", "key", "words"),
    [
        ("sequence_len: 1", "sequence_len", "preprocessing.global_max_sequence_length"),
        ("trainer: {max_length: 1}", "trainer.max_length", "preprocessing.global_max_sequence_length"),
        ("adapter: {lora_r: 8}", "adapter.lora_r", "mean r?"),
        ("num_train_epochs: 1", "num_train_epochs", "trainer.epochs"),
        ("gradient_accumulation_steps: 4", "gradient_accumulation_steps", "trainer.batch_size"),
        ("trainer: {learning_rate: 1}", "trainer.learning_rate", "optimizer.learning_rate"),
        ("trainer.epochs: 2", "trainer.epochs", "indent epochs under trainer"),
        ("adapter: lora", "adapter", "{type: lora}"),
        ("adapter: {target_modules: q_proj}", "adapter.target_modules", "a list"),
        ("trainer: {type: ppo}", "trainer.type", "sft"),
        ("trainer: {batch_size: true}", "trainer.batch_size", "whole number"),
        ("trainer: {batch_size: 2.5}", "trainer.batch_size", "whole number"),
        ("trainer: {precision: bfloat16}", "trainer.precision", "bf16?"),
        ("trainer:\n  seed:", "trainer.seed", "has no value"),
        ("optimizer: {momentum: 0.9}", "optimizer.momentum", "type to sgd"),
        ("optimizer: {type: sgd, betas: [0.9, 0.9]}", "optimizer.betas", "type to adamw"),
        ("optimizer: {betas: [0.9]}", "optimizer.betas", "a list of 2"),
        ("optimizer: {decay: 5}", "optimizer.decay", "wsd"),
        ("optimizer: {warmup: 1.0}", "optimizer.warmup", "share below 1"),
        ("optimizer: {learning_rate: nan}", "optimizer.learning_rate", "a number"),
        ("optimizer: {max_grad_norm: None}", "optimizer.max_grad_norm", "null?"),
        ("optimizer: {schedule: cosin}", "optimizer.schedule", "cosine?"),
        ("preprocessing: {chat_template: chatml}", "preprocessing.chat_template", ".jinja"),
        ("preprocessing: {chat_template: a.jinja}", "preprocessing.chat_template", "does not exist"),
        ("trainer: {save_every: 2 hours}", "trainer.save_every", "15min"),
        ("trainer: {keep_best: loss}", "trainer.keep_best", "eval_every"),
        ("trainer: {early_stopping: 2}", "trainer.early_stopping", "keep_best"),
        ("engine: {zero_stage: 2}", "engine.zero_stage", "type to deepspeed"),
        ("engine: {type: deepspeed, zero_stage: 2, offload: all}", "engine.offload", "stage 3"),
        ("engine: fsdp", "engine", "{type: fsdp}"),
        ("deepspeed: zero3.json", "deepspeed", "engine.type"),
        ("  eval: 1.0", "data.eval", "share below 1"),
        ("  eval: 0", "data.eval", "above 0"),
        ("  eval: row.csv", "data.eval", "rows.csv?"),
        ("  eval: {path: rows.csv, hold_out: 3}", "data.eval.path", "either"),
        ("  eval: {limit: 3}", "data.eval.path", "is missing"),
        ("  system: {text}", "data.system", '"{text}"'),
        ("  system: 'Hi {{ text }}'", "data.system", "single braces"),
        ("  messages: log", "data.messages", "cannot be used with"),
    ],
)
def test_one_mistake_gives_one_error_with_its_fix(problems, tail, key, words):
    ((line, found, text),) = problems(HEAD + tail)
    assert (line, found) == (6 + tail.count("\n"), key)
    assert words in text


def test_a_template_that_names_no_column_is_an_error(problems):
    ((_, key, text),) = problems(HEAD.replace('"{category}"', "category"))
    assert key == "data.completion" and '"{category}"' in text


def test_required_keys_are_named_once(problems):
    assert sorted(key for _, key, _ in problems("")) == ["base_model", "data.train"]
    assert [key for _, key, _ in problems("base_model: a/b\ndataset: x.csv")] == ["dataset"]
    assert [key for _, key, _ in problems(HEAD.replace("train:", "trian:"))] == ["data.trian"]


def test_the_schema_decides_what_a_scalar_means(load):
    text = HEAD.replace("owner/model", "{name: a/b, revision: 0012345}")
    recipe = load(text + "  system: no\n  shuffle: no\n  eval: 5e-2\noptimizer: {learning_rate: 1e-4, warmup: 1}")
    assert (recipe.base_model.revision, recipe.data.system, recipe.data.shuffle) == ("0012345", "no", False)
    assert (recipe.optimizer.learning_rate, recipe.data.eval.hold_out) == (1e-4, 0.05)
    assert type(recipe.optimizer.warmup) is int


def test_an_empty_section_has_its_defaults(load):
    recipe = load(HEAD + "adapter:\ntrainer:\npreprocessing:\n")
    assert (recipe.adapter.r, recipe.trainer.type, load(HEAD).adapter) == (16, "sft", None)


def test_anchors_and_merge_keys(load):
    text = HEAD.replace("rows.csv", "&t {path: rows.csv, limit: 9}") + "  eval: {<<: [*t, {path: x.csv}], limit: 2}"
    data = load(text, "data.train.limit=7").data
    assert (data.eval.path, data.eval.limit, data.train.limit) == (data.train.path, 2, 7)


def test_paths_start_from_where_they_were_written(load, tmp_path):
    (tmp_path / "rows.csv").write_text("text,category\nq,a\n")
    recipe = load(HEAD, "data.eval=rows.csv")
    assert (recipe.data.train.path, recipe.data.eval.path) == (f"{tmp_path}/in/rows.csv", f"{tmp_path}/rows.csv")
    assert recipe.output_dir == tmp_path / "runs/r"
    assert load(HEAD + "output_dir: o").output_dir == tmp_path / "in/o"


def test_overrides(load, problems):
    overrides = ["base_model.revision=v1", "adapter.target_modules=[a, b]", "data.prompt={text}: a=b", "data.eval=9"]
    recipe = load(HEAD, *overrides, "data.eval.limit=3", "optimizer.max_grad_norm=null", 'data.system="a\\nb"')
    assert (recipe.base_model.name, recipe.base_model.revision) == ("owner/model", "v1")
    assert (recipe.adapter.target_modules, recipe.data.prompt, recipe.data.system) == (
        ["a", "b"],
        "{text}: a=b",
        "a\nb",
    )
    assert (recipe.data.eval.hold_out, recipe.data.eval.limit, recipe.optimizer.max_grad_norm) == (9, 3, None)
    assert load(HEAD + "adapter: {r: 4}", "adapter=null").adapter is None
    assert [key for _, key, _ in problems(HEAD, "epochs", "trainer.seed.x=1")] == ["", "trainer.seed"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 25))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOMB, "expands"),
        (MERGE_BOMB, "expands"),
        ("a: &a [*a]", "nested"),
        ("a: " + "[" * 5000, "nested"),
        ("#" * (1 << 21), "1 MiB"),
        ("a: !!python/object/apply:os.getcwd []", "tag"),
        ("a:\n\tb: 1", "tabs"),
        ("prompt: Q: {text}", "quote"),
        ("a: \x07", "control character"),
        ("- a", "not a recipe"),
        ("a: é".encode("cp1252"), "UTF-8"),
    ],
    ids=range(11),
)
def test_yaml_that_is_refused(problems, text, words):
    ((_, _, message),) = problems(text)
    assert words in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(load, encoding):
    assert load(HEAD.replace("\n", "\r\n").encode(encoding)) == load(HEAD)


@pytest.mark.parametrize("system", ["null", "no", "1e3", "a: b\n #c é", "~"])
def test_a_dumped_recipe_reads_back_the_same(load, system):
    recipe = load(HEAD + f"  system: {json.dumps(system)}\n  eval: 0.00001\nadapter:\noptimizer: {{type: sgd}}")
    assert recipe.data.system == system
    assert load(dump_recipe(recipe)) == recipe
    jsonschema.validate(yaml.safe_load(dump_recipe(recipe)), keys.json_schema())


def test_every_key_is_described_and_every_suggestion_is_a_key():
    known = set(keys.all_keys())
    assert all(field.get("description") for key in known for field in keys.fields(key[:-1])[key[-1]])
    assert set(foreign.KEYS.values()) <= known


def test_generated_files_are_current(root):
    assert json.loads((root / "schemas/recipe.schema.json").read_text()) == keys.json_schema(), "run make generated"
    assert (root / "docs/reference/keys.md").read_text() == reference(), "run make generated"


def test_shipped_recipes_are_valid_for_ftcli_and_for_editors(root):
    paths = list((root / "recipes").glob("**/*.yaml"))
    assert paths
    for path in paths:
        load_recipe(path, checks=[check_files])
        jsonschema.validate(yaml.load(path.read_text(), EditorLoader), keys.json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(HEAD + "optimizer: {momentum: 0.9}"), keys.json_schema())


def test_mistakes_in_a_list_of_sources_are_placed_at_their_item(problems):
    sources = "train:\n  - rows.csv\n  - {path: rows.csv, wieght: 2}\n  - gone.csv\n  - {limit: 3}\n"
    sources += "  - {path: rows.csv, prompt: '{txet}'}\n  - {path: rows.csv, text: '{text}', system: a}"
    found = problems(HEAD.replace("train: rows.csv", sources))
    keys = ["1.wieght", "2", "3.path", "4.prompt", "5.system"]
    assert [problem[:2] for problem in found] == [(line, f"data.train.{key}") for line, key in enumerate(keys, 5)]
    assert "Did you mean weight?" in found[0][2]


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["data.train=[a/b]", "data.train.limit=1"], "data.train.limit"),
        (["data.train=[a/b]", "data.train.1.limit=1"], "data.train.1.limit"),
        (["data.train.prompt={category}"], "data.prompt"),
        (["data.eval={path: rows.csv, weight: 2}"], "data.eval.weight"),
        (["preprocessing={chat_template: none, chat_template_args: {a: 1}}"], "preprocessing.chat_template_args"),
    ],
)
def test_a_data_key_that_would_have_no_effect(problems, overrides, key):
    assert [found for _, found, _ in problems(HEAD, *overrides)] == [key]
