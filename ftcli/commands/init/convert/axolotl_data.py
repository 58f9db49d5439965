"""The data sets of an Axolotl config, and the keys that turn their rows into tokens."""

from typing import Any, NamedTuple

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert.ledger import Conversion, Fate, literal, renamed
from ftcli.data.formats.detect import as_template
from ftcli.data.formats.shaping import value_of

# Stanford Alpaca's format (Taori et al. 2023), for a row with an input and for one without.
_ALPACA = {
    "prompt": "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    "fallback_prompt": "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n",
    "completion": "{output}",
}
_CHATS = ("chat_template", "chat_template.default", "chat_template.argilla_chat", "bradley_terry.chat_template")
# After chatml. or llama3., these put columns that ftcli knows by their names into that template.
_KNOWN_COLUMNS = ("default", "intel", "prompt_pairs", "ultra")
_PLAIN = "none"


class _DataSet(NamedTuple):
    sources: list[dict[str, Any]]
    template: str | None  # the name or the text of its chat template; None for raw text


def convert(c: Conversion, trainer: str) -> None:
    """Fills in the recipe's data and preprocessing sections."""
    section = "pretraining_dataset" if c.get("pretraining_dataset") else "datasets"
    c.streams = bool(c.get("pretraining_dataset") or c.get("streaming"))
    if not isinstance(c.get(section, []), list):
        c.config[section] = [{"path": c.get(section)} if isinstance(c.get(section), str) else c.get(section)]
    count = len(c.get(section, []))
    if c.data or section == "pretraining_dataset":
        reason = "the command line gives the data" if c.data else "Axolotl reads only the first"
        c.settle(Fate.NOT_NEEDED, reason, *(f"{section}.{index}" for index in range(1, count)))
        count = min(count, 1)
    train = [_data_set(c, f"{section}.{index}", trainer) for index in range(count)]
    if c.data and not train:
        train = [_DataSet(sources.locate(c, section, {}), _template(c, section))]
    tests = [_data_set(c, f"test_datasets.{index}", trainer) for index in range(len(c.get("test_datasets", [])))]
    c.set("data.train", [source for data_set in train for source in data_set.sources] or None)
    evaluated = [source for data_set in tests for source in data_set.sources]
    c.set("data.eval", evaluated or c.get("val_set_size") or None, "val_set_size")
    c.set("data.deduplicate", c.get("dataset_exact_deduplication") or None, "dataset_exact_deduplication")
    _order(c, len(train))
    c.copy("preprocessing.global_max_sequence_length", "sequence_len", 512)
    _tokens(c)
    templates = {data_set.template for data_set in (*train, *tests) if data_set.template}
    if len(templates) > 1:
        c.refuse(section, "chat template for each data set", "Give all of them the same type and template.")
    if not templates:
        unused = "chat_template* train_on_inputs excess_length_strategy"
        c.not_needed({"raw text has no chat template, and is all trained": unused})
        return
    strategies = {"drop": "drop", "truncate": "truncate", "raise": "error"}
    c.translate("preprocessing.overflow", "excess_length_strategy", strategies, "drop")
    if c.recipe["preprocessing.overflow"] != "truncate" and any(not data_set.template for data_set in train):
        c.set("preprocessing.split_documents", True)
    c.set("preprocessing.train_on", "everything" if c.get("train_on_inputs") else None, "train_on_inputs")
    _convert_template(c, templates.pop())


def _order(c: Conversion, data_sets: int) -> None:
    """Converts the order of the rows. Without curriculum_sampling, Axolotl's sampler shuffles them in any case."""
    is_ordered = c.get("curriculum_sampling") or (c.streams and c.get("shuffle_merged_datasets") is False)
    is_mixed = data_sets > 1 and (c.get("shuffle_merged_datasets", True) or c.get("shuffle_before_merging_datasets"))
    keys = ("curriculum_sampling", "shuffle_merged_datasets", "shuffle_before_merging_datasets")
    c.set("data.shuffle", False if is_ordered and not is_mixed else None, *keys)


def _tokens(c: Conversion) -> None:
    added = list(c.get("special_tokens.additional_special_tokens", []))
    c.set("preprocessing.new_special_tokens", None, "special_tokens.additional_special_tokens")
    if isinstance(c.get("tokens"), list):
        added += c.get("tokens")
        c.set("preprocessing.new_special_tokens", None, "tokens")
    c.set("preprocessing.new_special_tokens", added or None)
    for key in filter(c.get, ("special_tokens.eos_token", "special_tokens.bos_token")):
        c.special_tokens[key] = c.get(key)
    c.not_needed({"the tokenizer's are used": "special_tokens.[beu]??_token"})


def _template(c: Conversion, key: str) -> str:
    """Returns the data set's chat template, or else the config's."""
    under = f"{key}." if c.get(f"{key}.chat_template") or c.get(f"{key}.chat_template_jinja") else ""
    return str(c.get(f"{under}chat_template_jinja") or c.get(f"{under}chat_template", "tokenizer_default"))


def _convert_template(c: Conversion, template: str) -> None:
    ours = "preprocessing.chat_template"
    if template == _PLAIN:
        c.set(ours, _PLAIN)
        c.not_needed({"these rows' formats use no chat template": "chat_template*"})
        return
    c.set(ours, None, "chat_template", "chat_template_jinja")
    c.copy("preprocessing.chat_template_args", "chat_template_kwargs")
    if "{" in template:
        c.files[".jinja"] = template
        c.set(ours, ".jinja")
    elif "." in template or "/" in template:
        c.set(ours, c.place(template))
    elif template == "chatml":
        c.set(ours, "chatml_tools")
    elif not template.startswith("tokenizer_default"):
        c.warn("chat_template", f"the tokenizer's stands for {template}; a base model may need a .jinja file")


def _data_set(c: Conversion, key: str, trainer: str) -> _DataSet:
    entry = c.get(key)
    is_train = not key.startswith("test")
    located = sources.locate(c, key, entry, is_train)
    columns, template = _format(c, key, trainer, located[0])
    located = [source | columns | source for source in located]  # the path comes first, and its keys prevail
    reads_context = template != _PLAIN and not (trainer == "dpo" and c.get(f"{key}.type") in _CHATS)
    sources.require_no_other_columns(c, key, located[0], *(("system", "tools") if reads_context else ()))
    c.settle(Fate.CONVERTED, "data.train" if is_train else "data.eval", *(f"{key}.{k}" for k in sources.PLACE_KEYS))
    c.not_needed({"a file's format goes by its extension": f"{key}.ds_type"})
    c.not_needed({"no code of a data set's is run": f"{key}.trust_remote_code {key}.preprocess_shards"})
    c.close(key)
    return _DataSet(located, template)


def _format(c: Conversion, key: str, trainer: str, source: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Returns the column keys for a data set's type, and its chat template."""
    kind = c.get(f"{key}.type", "pretrain" if key.startswith("pretraining") else None)
    if isinstance(kind, dict):
        columns = _instructions(c, f"{key}.type", source) if trainer == "sft" else _judged(c, f"{key}.type", trainer)
        return columns, _PLAIN
    c.settle(Fate.CONVERTED, "data.train", f"{key}.type")
    if kind in ("completion", "pretrain"):
        c.settle(Fate.CONVERTED, "data.train", f"{key}.field", f"{key}.text_column")
        return {"text": as_template(c.get(f"{key}.field") or c.get(f"{key}.text_column", "text"))}, None
    if kind == "alpaca":
        return _ALPACA, _PLAIN
    if kind in _CHATS or (kind is None and trainer == "grpo"):
        return _chat(c, key, trainer), _template(c, key)
    family, _, variant = str(kind).partition(".")
    if trainer != "sft" and family in ("chatml", "llama3") and variant in _KNOWN_COLUMNS:
        return {}, family
    if trainer == "sft" and kind is None:
        c.refuse(f"{key}.type", "reader for rows of token ids, which a data set without a type has", "Give a type.")
    if trainer == "sft" or kind not in (None, "passthrough.default"):
        fix = "Write the format out under type, or use chat_template."
        c.refuse(f"{key}.type", f"format {kind}, which is Python code there", fix)
    return {}, _PLAIN


def _chat(c: Conversion, key: str, trainer: str) -> dict[str, Any]:
    """Converts the keys of a data set of conversations."""
    sources.require_usual_fields(c, f"{key}.message_field_role", f"{key}.message_field_content")
    mappings = f"{key}.message_property_mappings"
    sources.require_usual_fields(c, f"{mappings}.role", f"{mappings}.content")
    if c.get(f"{key}.field_thinking") in ("reasoning_content", "reasoning", "thinking"):
        c.not_needed({"messages are read so anyway": f"{key}.field_thinking"})
    if c.get(f"{key}.message_field_training") in ("train", "loss", "weight"):
        c.not_needed({"messages are read so anyway": f"{key}.message_field_training"})
    trained = set(c.get(f"{key}.roles_to_train", ["assistant"]))
    if trained & {"system", "user", "assistant", "tool"} != {"assistant"}:
        fix = "Write [assistant]. For every role, set train_on_inputs too."
        c.refuse(f"{key}.roles_to_train", "training on these roles alone", fix)
    c.only_as({f"{key}.train_on_eos": "turn", f"{key}.train_on_eot": "turn"})
    c.not_needed({"the template's field for reasoning is found": f"{key}.template_thinking_key"})
    columns = {"messages": c.get(f"{key}.field_messages"), "tools": c.get(f"{key}.field_tools")}
    if trainer in ("dpo", "reward"):
        columns |= {side: as_template(c.get(f"{key}.field_{side}")) for side in ("chosen", "rejected")}
    roles = {role: c.get(f"{key}.roles.{role}", []) for role in ("system", "user", "assistant", "tool")}
    names = ["roles_to_train", "chat_template", "chat_template_jinja"]
    names += [*(f"field_{name}" for name in columns), *(f"roles.{role}" for role in roles)]
    c.settle(Fate.CONVERTED, "data.train", *(f"{key}.{name}" for name in names))
    return columns | {"roles": sources.unusual_roles(roles)}


def _fields(c: Conversion, key: str, *names: str) -> dict[str, str]:
    """Returns the template of each column that a spelt-out format may use."""
    c.settle(Fate.CONVERTED, "data.train", *(f"{key}.field_{name}" for name in names))
    return {name: str(as_template(c.get(f"{key}.field_{name}", name))) for name in names}


def _spelt_out(c: Conversion, key: str, default: str, fields: dict[str, str]) -> str:
    c.settle(Fate.CONVERTED, "data.train", key)
    try:
        return renamed(c.get(key) or default, fields)
    except ValueError as error:
        c.refuse(
            key, f"template for that: {error}", f"Use only the fields {', '.join(fields)}, and double other braces."
        )


def _judged(c: Conversion, key: str, trainer: str) -> dict[str, Any]:
    """Converts a spelt-out format for pairs or labelled answers."""
    sides = ("completion",) if trainer == "kto" else ("chosen", "rejected")
    fields = _fields(c, key, "system", "prompt", *sides)
    columns = {name: _spelt_out(c, f"{key}.{name}_format", f"{{{name}}}", fields) for name in ("prompt", *sides)}
    if trainer == "kto":
        c.settle(Fate.CONVERTED, "data.train", f"{key}.field_label")
        columns["label"] = c.get(f"{key}.field_label", "label")
    return columns


def _instructions(c: Conversion, key: str, source: dict[str, Any]) -> dict[str, Any]:
    """Converts a spelt-out format for instructions. Axolotl picks its parts by which of a row's cells are blank."""
    fields = _fields(c, key, "system", "instruction", "input", "output")
    c.settle(Fate.CONVERTED, "data.train", f"{key}.system_prompt")
    has_system = _is_filled(c, key, source, "system")
    system = literal(c.get(f"{key}.system_prompt", "")) if has_system == {None} else fields["system"]
    opening = _spelt_out(c, f"{key}.system_format", "{system}", {"system": system})
    if not system or has_system == {False}:
        opening = ""
    elif len(has_system) > 1 and (opening != system or None in has_system):
        c.refuse(f"{key}.system_format", "format for a system message that only some rows have", "Fill it in for all.")
    asked = {name: fields[name] for name in ("instruction", "input")}
    prompt = opening + _spelt_out(c, f"{key}.format", "{instruction} {input} ", asked)
    fallback = opening + _spelt_out(c, f"{key}.no_input_format", "{instruction} ", asked)
    if fields["input"] in prompt:
        return {"prompt": prompt, "fallback_prompt": fallback, "completion": fields["output"]}
    has_input = {True} if prompt == fallback else _is_filled(c, key, source, "input")
    if True in has_input and len(has_input) > 1:
        c.refuse(f"{key}.format", "choice of format by an input that is not shown", "Make no_input_format the same.")
    return {"prompt": prompt if True in has_input else fallback, "completion": fields["output"]}


def _is_filled(c: Conversion, key: str, source: dict[str, Any], name: str) -> set[bool | None]:
    """Returns the states that a field has in the first rows: filled, blank, or None for absent."""
    column = c.get(f"{key}.field_{name}")
    if seen := sources.look(c, source):
        values = (value_of(record, column or name) for record in seen.records)
        return {None if value is None else bool(value) for value in values}
    c.warn(key, f"the rows cannot be read, so they are taken to have {'a' if column else 'no'} {name} field")
    return {True} if column else {None}
