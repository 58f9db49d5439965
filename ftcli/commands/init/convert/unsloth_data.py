"""Converts the data of an Unsloth script: where the rows come from, how it formats them, and what is trained."""

from typing import Any

from ftcli.commands.init.convert import sources, trl
from ftcli.commands.init.convert.ledger import THE_SECTION, Conversion, Fate
from ftcli.commands.init.convert.python_script import Script
from ftcli.commands.init.convert.python_values import (
    Call,
    settings_of,
)
from ftcli.commands.init.convert.unsloth_rows import PythonError, Rows, column_keys, formatted_rows, refuse_python
from ftcli.data.formats.detect import as_template
from ftcli.errors import InputError

_COLLATORS = ("DataCollatorForSeq2Seq", "UnslothVisionDataCollator")
# The positional parameters of the functions whose keywords are settings.
_HELPERS = {
    "get_chat_template": "tokenizer chat_template",
    "train_on_responses_only": "trainer instruction_part response_part",
}


def require_certain(c: Conversion, call: Call) -> None:
    """Refuses a call that the script makes only under some condition."""
    if not call.is_certain:
        cause = f"{c.path}, {call.place}: ftcli cannot tell whether {call.name} is called without running the script."
        raise InputError(f"{cause}\n  Take it out of the condition, the loop or the try block.")


def convert(c: Conversion, script: Script, trainer_call: Call, calls: list[Call], trainer: str) -> None:
    """Fills in the recipe's data and preprocessing sections. `calls` are those that come before training."""
    _helper_calls(c, trainer_call, calls)
    trl.convert_packing(c, trainer)
    try:
        rows = formatted_rows(c, script, trainer_call, "train_dataset")
        columns = column_keys(c, rows, trainer)
        source = _source(c, rows, "load_dataset", is_train=True)
    except PythonError:
        if not c.data:
            raise
        rows, columns = None, {}
        source = sources.locate(c, {})[0]
    if c.data and not (columns and sources.fits(c, source | columns)):
        c.warn(
            "train_dataset",
            "the script's formatting is not applied to the given data, whose columns ftcli finds by their names",
        )
        columns = {}
    c.set("data.train", [source | columns])
    if trainer_call.keywords.get("eval_dataset") is not None:
        _evaluation(c, script, trainer_call, rows, trainer)
    if rows and rows.split:
        if rows.side != "train" or "data.eval" in c.recipe:
            refuse_python(c, rows.split.place, "this train_test_split of the rows")
        c.set("data.eval", _held_out(c, rows.split))
    _what_is_trained(c, trainer, source | columns, is_formatted=rows is None or bool(rows.made))
    _chat_template(c)
    _images(c)
    sources.convert_streaming(c, "load_dataset.streaming")
    c.not_needed("ftcli tokenises the rows itself", "dataset_kwargs.skip_prepare_dataset")
    c.converted_to_data("dataset_text_field formatting_func")


def _helper_calls(c: Conversion, trainer_call: Call, calls: list[Call]) -> None:
    """Puts the keywords of the collator, get_chat_template and train_on_responses_only into the config."""
    collator = trainer_call.keywords.get("data_collator")
    if collator is not None and not (isinstance(collator, Call) and collator.name in _COLLATORS):
        c.refuse("data_collator", "way to run the script's own collator, which makes the tokens and their labels")
    for call in calls:
        if call is collator or (call.name in _HELPERS and not call.is_change):
            require_certain(c, call)
            settings = settings_of(c, call, *_HELPERS.get(call.name, "model processor").split())
            for name in ("tokenizer", "trainer", "model", "processor"):
                settings.pop(name, None)
            c.config[call.name] = settings or True
    c.not_needed("rows are never padded", "DataCollatorForSeq2Seq", "*Collator.pad_to_multiple_of")


def _source(c: Conversion, rows: Rows, section: str, is_train: bool) -> dict[str, Any]:
    """Converts the call of load_dataset, whose keywords go in the config's `section`."""
    c.config[section] = settings_of(c, rows.loader, "path", "name")
    loader = c.under(section)
    if c.data and is_train:
        c.not_needed("the command line gives the data", section)
        return sources.locate(c, {})[0]
    loader.refuse_any({"column_names": "setting that names a file's columns"})
    entry = {key: loader.get(key) for key in sources.PLACE_KEYS}
    if not rows.split:
        entry["split"] = entry["split"] or rows.side
    if isinstance(entry["data_files"], dict) and entry["split"] in entry["data_files"]:
        entry |= {"data_files": loader.get(f"data_files.{entry['split']}"), "split": None}
    located = sources.locate(loader, entry, is_train)
    if len(located) > 1:
        loader.refuse("data_files", "conversion for several files here", "Write a glob, or join the files.")
    loader.converted_to_data(*sources.PLACE_KEYS, is_train=is_train)
    loader.not_needed("that only says how the files are fetched", "num_proc cache_dir trust_remote_code")
    if is_train:
        c.streams = bool(loader.get("streaming"))
    if "first" in rows.taken:
        return located[0] | sources.first_rows(located[0], rows.taken["first"])
    return located[0] | rows.taken


def _evaluation(c: Conversion, script: Script, trainer_call: Call, train: Rows | None, trainer: str) -> None:
    """Converts eval_dataset: the other side of a train_test_split, or rows of their own."""
    if train is None:
        c.warn("eval_dataset", "the script's code makes those rows, so the recipe has none; set data.eval")
        return
    rows = formatted_rows(c, script, trainer_call, "eval_dataset")
    if rows.split is None:
        c.set("data.eval", [_source(c, rows, "eval_dataset", is_train=False) | column_keys(c, rows, trainer)])
    elif rows.split is not train.split or (train.side, rows.side) != ("train", "test"):
        refuse_python(c, rows.split.place, "this train_test_split of the rows")


def _held_out(c: Conversion, split: Call) -> Any:
    """Converts a train_test_split, and returns the share or the number of rows that it holds out."""
    c.config[split.name] = settings_of(c, split, "test_size")
    settings = c.under(split.name)
    settings.only_as({"shuffle": True})
    settings.converted_to_data("test_size seed", is_train=False)
    return settings.get("test_size", 0.25)


def _what_is_trained(c: Conversion, trainer: str, source: dict[str, Any], is_formatted: bool) -> None:
    """Converts which tokens are trained: all of a formatted row, unless the script asks for the responses only."""
    only_answers = c.under("train_on_responses_only")
    if c.get("UnslothVisionDataCollator.train_on_responses_only"):
        only_answers = c.under("UnslothVisionDataCollator")
    if not is_formatted and trainer == "sft" and _reads_the_text_field(c, source):
        c.set("data.text", as_template(c.get("dataset_text_field") or "text"))
        c.warn("dataset_text_field", "ftcli ends each text with the end-of-text token, and Unsloth does not")
    elif not is_formatted:
        trl.convert_what_is_trained(c, trainer, source)
    elif source.keys() & {"messages", "prompt"}:
        sources.require_no_other_columns(c.under("train_dataset"), source)
    elif trainer == "sft" and "text" not in source and sources.is_raw_text(c, source):
        c.set("data.text", "{text}")
    is_text = source.get("text") or c.recipe.get("data.text")
    if is_text:
        c.set("preprocessing.split_documents", False)
    elif is_formatted and trainer == "sft":
        c.set("preprocessing.train_on", "everything")
    if not only_answers.get(THE_SECTION):
        return
    if is_text:
        fix = "Give the rows as messages, or as prompts and completions: ftcli init DATA --from SCRIPT."
        only_answers.refuse(THE_SECTION, "way to find the responses in text that is already formatted", fix)
    turns = "last_answer" if only_answers.get("last_response_only") else "answers"
    only_answers.set("preprocessing.train_on", turns, "instruction_part", "response_part", "last_response_only")
    only_answers.not_needed("answers are found from the chat template", "train_on_responses_only force_match num_proc")
    if c.get("train_on_responses_only") is True:
        c.set("preprocessing.train_on", None, "train_on_responses_only")
    if only_answers.get("response_part"):
        only_answers.warn("response_part", "each whole answer is trained, as the chat template marks it")


def _reads_the_text_field(c: Conversion, source: dict[str, Any]) -> bool:
    """Returns whether Unsloth trains on a column of text. Unlike TRL, it prefers that to a column of messages."""
    if "UnslothVisionDataCollator" in c.config:
        return False
    survey = sources.try_survey(c, source)
    if survey is None:
        c.warn(source["path"], "the rows cannot be read, so they are taken to be raw text")
        return True
    columns = survey.records[0].fields.keys()
    return (c.get("dataset_text_field") or "text") in columns and not {"prompt", "completion"} <= columns


def _chat_template(c: Conversion) -> None:
    """Converts get_chat_template, whose templates are Unsloth's own."""
    if "get_chat_template" not in c.config:
        return
    chat = c.under("get_chat_template")
    name = chat.get("chat_template", "chatml")
    if not isinstance(name, str):
        fix = "Remove it, and set preprocessing.chat_template to a .jinja file in the recipe."
        chat.refuse("chat_template", "conversion for a template with its own stop token", fix)
    chat.refuse_any({"system_message": "setting for a template's default system message"})
    chat.not_needed("ShareGPT's roles are read anyway", "mapping")
    chat.not_needed("the stop token is found from the chat template", "map_eos_token")
    chat.settle(Fate.CONVERTED, "preprocessing.chat_template", "chat_template")
    if c.get("get_chat_template") is True:
        c.set("preprocessing.chat_template", None, "get_chat_template")
    if c.recipe["data.train"][0].get("text") or c.recipe.get("data.text"):
        return
    if name == "chatml":
        c.set("preprocessing.chat_template", "chatml_tools")
        chat.warn("map_eos_token", "no token is renamed, so a tokenizer without <|im_end|> needs new_special_tokens")
    else:
        chat.warn(
            "chat_template",
            f"the tokenizer's chat template is used instead of {name}; a base model may need a .jinja file",
        )


def _images(c: Conversion) -> None:
    """Converts the collator for images, and whether the vision encoder trains."""
    switch = "get_peft_model.finetune_vision_layers"
    if "UnslothVisionDataCollator" not in c.config:
        c.not_needed("the data has no images", switch)
        return
    is_trained = "adapter.type" not in c.recipe or c.get(switch, True)
    c.set("trainer.train_vision", "tower" if is_trained else None, switch)
    collator = c.under("UnslothVisionDataCollator")
    if collator.get("resize") != "max":
        collator.warn("resize", "Unsloth shrinks large images; for that, set preprocessing.max_image_pixels")
    collator.not_needed("the model's processor sizes the images", "resize resize_dimension")
    collator.copy("preprocessing.global_max_sequence_length", "max_seq_length")
    collator.only_as({"ignore_index": -100})
    if c.get("UnslothVisionDataCollator") is True:
        c.converted_to_data("UnslothVisionDataCollator")
