"""Converts ms-swift's data sets, its row formats, and the arguments that turn rows into tokens."""

import os
import re
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert import modelscope, sources
from ftcli.commands.init.convert.ledger import Conversion, literal, read_script
from ftcli.commands.init.convert.modelscope import BuiltIn
from ftcli.commands.init.survey import Survey
from ftcli.data.formats.columns import parsed
from ftcli.data.formats.content import REASONING_KEYS
from ftcli.data.formats.detect import as_template
from ftcli.data.formats.messages import holds_messages

_DATA_SET = re.compile(r"(?:(?P<hub>hf|ms)::)?(?P<name>.+?)(?::(?!//)(?P<subsets>[^#]+))?(?:#(?P<count>\d+))?", re.I)
# The names that ms-swift takes for each part of a row. The first is its own.
_ALIASES = {
    "messages": "messages conversation conversations",
    "system": "system system_prompt",
    "query": "query prompt input instruction question problem",
    "response": "response answer output targets target answer_key answers solution text completion content",
    "images": "images image",
}
_OTHER_COLUMNS = {
    "video videos": "training on video",
    "audio audios": "training on audio",
    "objects": "grounding boxes",
    "rejected_images rejected_tools": "pair whose sides have different images or tools",
    "teacher_prompt": "separate prompt for the teacher",
}
_IGNORED_IN_MESSAGES = ("weight", "loss_weight", "loss_mask", "train", "trainable", "training", *REASONING_KEYS)
_TRAIN_ON = {"default": None, "last_round": "last_answer", "all": "everything"}
_OVERFLOWS = {"delete": "drop", "right": "truncate", "left": "truncate_prompt", "split": "truncate"}


def convert(c: Conversion, trainer: str) -> None:
    """Fills in the recipe's data and preprocessing sections."""
    c.streams = bool(c.get("streaming"))
    c.set("data.train", convert_data_sets(c, "dataset", trainer) or None)
    c.converted_to_data("dataset columns system disable_auto_column_mapping")
    if c.get("eval_strategy", c.get("save_strategy")) is False:
        c.not_needed("ms-swift does not evaluate here", "val_dataset split_dataset_ratio")
    elif c.get("val_dataset"):
        c.set("data.eval", convert_data_sets(c, "val_dataset", trainer), "val_dataset", "val_dataset_shuffle")
    elif not c.streams:
        c.copy_if_on("data.eval", "split_dataset_ratio")
    c.not_needed("ms-swift holds no rows out here", "split_dataset_ratio val_dataset_shuffle")
    c.only_as({"train_sampling_strategy": "random"})
    is_shuffled = c.get("dataset_shuffle", True) or (trainer != "grpo" and c.get("train_dataloader_shuffle", True))
    c.set("data.shuffle", None if is_shuffled else False, "dataset_shuffle", "train_dataloader_shuffle")
    added: list[str] = []
    for token in c.get("new_special_tokens", []):
        added += _text_or_file(c, token).split() if token.endswith(".txt") else [token]
    c.set("preprocessing.new_special_tokens", added or None, "new_special_tokens")
    is_text = all(source.get("text") for source in c.recipe.get("data.train", ()))
    _length(c, trainer, is_text)
    _template(c, is_text)
    _what_is_trained(c, trainer, is_text)


def may_have_images(c: Conversion) -> bool:
    """Returns whether a training source has images. One whose rows could not be read has no such key, and may."""
    return any(source.get("images", True) for source in c.recipe.get("data.train", ()))


def _text_or_file(c: Conversion, value: str) -> str:
    """Returns an argument's text, in which \\n is a line break, or the text of the .txt file that it names."""
    if value.endswith(".txt"):
        return read_script(Path(c.place(value)))
    return value.replace("\\n", "\n")


def _length(c: Conversion, trainer: str, is_text: bool) -> None:
    """Converts the length limit, and what becomes of a longer row. grpo's limit is on the prompt alone."""
    length = c.get("max_length")
    if length and trainer == "grpo":
        length += c.get("max_completion_length")
        c.arithmetic.append("The length limit is max_length for the prompt, plus the longest sample")
    c.set("preprocessing.global_max_sequence_length", length, "max_length")
    c.defaults["truncation_strategy"] = "left" if trainer == "grpo" else "delete"
    strategy = c.get("truncation_strategy")
    if (strategy == "split" and not is_text) or (strategy == "left" and is_text):
        c.refuse("truncation_strategy", f"{strategy} truncation of such rows", "Write delete or right.")
    c.translate("preprocessing.overflow", "truncation_strategy", _OVERFLOWS)
    if strategy == "left":
        c.warn(
            "truncation_strategy",
            "a longer row loses the start of its prompt's text, and keeps the chat template's tokens",
        )
    if strategy == "right" and is_text:
        c.set("preprocessing.split_documents", False)


def _template(c: Conversion, is_text: bool) -> None:
    """Converts the chat template. ms-swift writes its own for each family of models."""
    keys = "template template_backend agent_template enable_thinking add_non_thinking_prefix disable_ignore_empty_think"
    if not c.get("use_chat_template", True):
        c.set("preprocessing.chat_template", None if is_text else "none", "use_chat_template")
        c.not_needed("the rows get no chat template", keys)
        return
    c.set("preprocessing.chat_template", None, "use_chat_template", *keys.split())
    if c.get("template_backend") != "jinja":
        name = c.get("template", "its own")
        cause = f"the tokenizer's chat template is used instead of ms-swift's ({name})"
        c.warn("template", f"{cause}, and may differ in the default system message, tools and empty <think> blocks")
    if c.get("agent_template"):
        c.warn("agent_template", f"the tokenizer's tool format is used instead of {c.get('agent_template')}")
    if c.get("enable_thinking") is not None:
        c.set("preprocessing.chat_template_args", {"enable_thinking": c.get("enable_thinking")})


def _what_is_trained(c: Conversion, trainer: str, is_text: bool) -> None:
    """Converts loss_scale: which turns are trained, and then any rules that weight their text."""
    names = c.get("loss_scale", "default").split("+")
    turns = names.pop(0) if names[0] in _TRAIN_ON else "default"
    for name in names:
        if name != "ignore_empty_think":
            c.refuse("loss_scale", f"weighting of an answer's parts, as {name} does", "Write default or last_round.")
        c.warn("loss_scale", "an empty <think> block is trained, unless the chat template puts it in the prompt")
    if trainer in ("sft", "gkd") and not is_text:
        c.set("preprocessing.train_on", _TRAIN_ON[turns], "loss_scale")
    elif trainer in ("dpo", "kto") and turns != "last_round":
        c.warn("loss_scale", "only the last answer is scored, where ms-swift scores earlier turns too")
    c.not_needed("this method or these rows decide what is trained", "loss_scale")
    c.not_needed("that only chooses how the loss is computed", "is_binary_loss_scale")


def convert_data_sets(c: Conversion, key: str, trainer: str) -> list[dict[str, Any]]:
    """Returns the recipe's sources for the data sets at `key`, each written as [HF::]NAME[:SUBSET/...][#ROWS]."""
    if c.data and key == "dataset":
        return [_with_columns(c, key, trainer, sources.locate(c, {})[0], BuiltIn(""), None)]
    converted = []
    for text in c.get(key, []):
        written = _DATA_SET.fullmatch(text)
        if written is None:
            c.refuse(key, "data set without a name")
        parts = {"name": text} if os.path.exists(c.place(text)) else written.groupdict()
        known = modelscope.data_set(c, key, parts["name"], str(parts.get("hub")).lower() == "hf")
        if known.difference:
            c.warn(key, f"for {parts['name']}, ms-swift {known.difference}")
        subsets = (parts.get("subsets") or "default").split("/")
        count = int(parts["count"]) if parts.get("count") else None
        if subsets == ["all"] or (count and len(subsets) > 1):
            c.refuse(key, f"way to take {text} as one data set", "List each subset as a data set of its own.")
        for subset in subsets:
            entry = {"path": known.hub_id, "name": None if subset == "default" else subset, "split": known.split}
            source = sources.locate(c.under(key), entry, is_train=False)[0]
            converted.append(_with_columns(c, key, trainer, source, known, count))
    return converted


def _with_columns(
    c: Conversion, key: str, trainer: str, source: dict[str, Any], known: BuiltIn, count: int | None
) -> dict[str, Any]:
    """Returns a source with the keys that read and sample its rows as ms-swift does."""
    survey = sources.try_survey(c, source)
    if count:
        source |= _sampled(c, key, source, survey, count)
    names = list(survey.records[0].fields) if survey else known.columns.split()
    if not names:
        _without_the_rows(c, source)
        return source | _system(c, None, None, None)
    columns = _columns(c, names, known)
    for others, feature in _OTHER_COLUMNS.items():
        if columns.keys() & others.split():
            c.refuse(key, f"{feature}, which {source['path']} has")
    if "messages" in columns:
        source |= _conversations(c, key, trainer, columns, survey)
    else:
        source |= _exchanges(c, key, trainer, columns, known, survey)
    source["images"] = columns.get("images")
    if source.get("text"):
        return source
    source |= _system(c, columns.get("system"), source.get("messages"), survey)
    source["tools"] = columns.get("tools")
    if trainer == "kto":
        source["label"] = columns.get("label")
    if trainer == "reward":
        source["margin"] = columns.get("margin")
    if source.get("messages"):
        sources.require_no_other_columns(c.under(key), source, "template_args", "history", "material")
    elif "chat_template_kwargs" in columns:
        c.refuse(key, "chat_template_kwargs in rows that are not messages", "Write the rows as messages.")
    return source


def _without_the_rows(c: Conversion, source: dict[str, Any]) -> None:
    """Warns that ftcli will find the columns by their names, or refuses arguments that need more than that."""
    if c.get("columns"):
        fix = "Convert the config where its data can be read."
        c.refuse("columns", f"way to rename the columns of {source['path']} without reading it", fix)
    cause = "the rows cannot be read, so their columns are found by ftcli's rules instead of ms-swift's rules"
    c.warn(source["path"], f"{cause}; convert again where they can be read")


def _sampled(c: Conversion, key: str, source: dict[str, Any], survey: Survey | None, count: int) -> dict[str, Any]:
    """Returns the key for NAME#ROWS. ms-swift repeats the rows of a smaller data set."""
    if survey is None and not c.streams:
        c.warn(key, f"{source['path']} cannot be counted. If it has under {count} rows, ms-swift repeats them")
    elif survey and survey.count < count and not c.streams:
        return sources.resampled(c, key, source, count)
    is_drawn = c.get("val_dataset_shuffle") if key == "val_dataset" else c.get("dataset_shuffle", True)
    if is_drawn and not c.streams:
        return {"limit": count}
    return sources.first_rows(source, count)


def _columns(c: Conversion, names: list[str], known: BuiltIn) -> dict[str, str]:
    """Returns the rows' columns by ms-swift's names. An alias counts only if no other column means the same."""
    renamed = {old.lower(): new for old, new in {**known.renamed, **c.get("columns", {})}.items()}
    columns = {renamed.get(name.lower(), name): name for name in names}
    if c.get("disable_auto_column_mapping"):
        return columns
    for part, aliases in _ALIASES.items():
        found = [column for name, column in columns.items() if name.lower() in aliases.split()]
        if len(found) == 1:
            columns[part] = found[0]
    return columns


def _exchanges(
    c: Conversion, key: str, trainer: str, columns: dict[str, str], known: BuiltIn, survey: Survey | None
) -> dict[str, Any]:
    """Returns the column keys for rows with a query and a response, or in Alpaca's format."""
    templates = {part: as_template(column) for part, column in columns.items()}
    keys = {"prompt": known.prompt or templates.get("query"), "history": columns.get("history")}
    answer = columns.get("response")
    if {"instruction", "input"} <= columns.keys():
        keys["prompt"] = f"{templates['instruction']}\n{templates['input']}"
        keys["fallback_prompt"] = templates["instruction"]
        answer = columns.get("output", answer)
    if answer and survey and isinstance(survey.records[0].fields[answer], list):
        answer += ".0"
    if answer and not keys["prompt"]:
        return _raw_text(c, key, answer)
    needs_answers = trainer != "grpo" and not (trainer == "gkd" and c.get("lmbda") == 1)
    if not keys["prompt"] or (needs_answers and not answer):
        fix = """Name them, as in --columns '{"a": "query", "b": "response"}'."""
        c.refuse(key, f"way to tell the query and the response among {', '.join(dict.fromkeys(columns.values()))}", fix)
    if trainer in ("dpo", "reward"):
        return keys | {"chosen": as_template(answer), "rejected": templates.get("rejected_response")}
    if trainer == "grpo":
        return keys | {"completion": templates.get("solution") or as_template(answer)}
    return keys | {"completion": as_template(answer)}


def _conversations(
    c: Conversion, key: str, trainer: str, columns: dict[str, str], survey: Survey | None
) -> dict[str, Any]:
    """Returns the column keys for rows of messages. In a pair, they end with the chosen answer."""
    column = columns["messages"]
    conversations = _messages(survey, column)
    if conversations and all([message.get("role") for message in turns] == ["assistant"] for turns in conversations):
        return _raw_text(c, key, f"{column}.0.content")
    if survey and not conversations:
        c.refuse(key, f"reader for the turns in {column}", "Write each message with a role and a content.")
    filled = {name for turns in conversations for message in turns for name in message if message[name] is not None}
    ignored = filled.intersection(_IGNORED_IN_MESSAGES)
    if ignored:
        c.refuse(key, f"way to leave out the messages' {min(ignored)}, which ms-swift does not read", "Remove it.")
    if trainer in ("dpo", "reward"):
        rejected = columns.get("rejected_messages", columns.get("rejected_response"))
        return {"messages": column, "chosen": as_template(column), "rejected": as_template(rejected)}
    if trainer == "grpo":
        return {"messages": column, "completion": as_template(columns.get("solution"))}
    return {"messages": column}


def _messages(survey: Survey | None, column: str) -> list[list[dict[str, Any]]]:
    """Returns the conversations in a column of the first rows."""
    cells = [record.fields.get(column) for record in survey.records] if survey else []
    return [parsed(cell) for cell in cells if holds_messages(cell) and isinstance(parsed(cell), list)]


def _raw_text(c: Conversion, key: str, column: str) -> dict[str, Any]:
    """Returns the column key for rows that have an answer and no question."""
    if c.get("use_chat_template", True):
        fix = "For raw text, use swift pt or --use_chat_template false. Otherwise name the query with --columns."
        c.refuse(key, "chat template for rows that have only an answer", fix)
    return {"text": as_template(column)}


def _system(c: Conversion, column: str | None, messages: str | None, survey: Survey | None) -> dict[str, Any]:
    """Returns the source's system message. The argument is only a default, for rows that have none."""
    if not c.get("use_chat_template", True):
        return {}
    default = c.get("system")
    has_own = {False}
    if survey and column:
        has_own = {bool(record.fields.get(column)) for record in survey.records}
    elif survey and messages:
        has_own = {turns[0].get("role", turns[0].get("from")) == "system" for turns in _messages(survey, messages)}
    if default == "":
        c.warn("system", "if the chat template has a default system message, that message is still added")
    if not default:
        return {"system": as_template(column)}
    if len(has_own) > 1:
        c.refuse("system", "default system message for only some rows", "Give each row its own, and remove this.")
    if True in has_own:
        c.warn("system", "the first rows have their own system messages, so no row gets this one")
        return {"system": as_template(column)}
    return {"system": literal(_text_or_file(c, default))}
