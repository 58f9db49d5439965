"""Converts the data sets of an Axolotl config, and the keys that turn their rows into tokens."""

from typing import Any, NamedTuple

from ftcli.commands.init.convert import sources
from ftcli.commands.init.convert.ledger import THE_SECTION, Conversion, format_to_template, literal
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
_ROLES = ("system", "user", "assistant", "tool")
_PLAIN = "none"  # as a chat template


class _DataSet(NamedTuple):
    sources: list[dict[str, Any]]
    template: str | None  # the name or the text of its chat template; None for raw text


def convert(c: Conversion, trainer: str) -> None:
    """Fills in the recipe's data and preprocessing sections."""
    section = "pretraining_dataset" if c.get("pretraining_dataset") else "datasets"
    c.streams = bool(c.get("pretraining_dataset") or c.get("streaming"))
    entries = c.get(section, [])
    if isinstance(entries, str):
        c.config[section] = [{"path": entries}]
    elif not isinstance(entries, list):
        c.config[section] = [entries]
    count = len(c.get(section, []))
    if c.data or section == "pretraining_dataset":
        reason = "the command line gives the data" if c.data else "Axolotl reads only the first"
        c.not_needed(reason, *(f"{section}.{index}" for index in range(1, count)))
        count = min(count, 1)
    train = [_data_set(c, f"{section}.{index}", trainer) for index in range(count)]
    if c.data and not train:
        train = [_DataSet(sources.locate(c, {}), _template(c, c.under(section)))]
    tests = [_data_set(c, f"test_datasets.{index}", trainer) for index in range(len(c.get("test_datasets", [])))]
    c.set("data.train", [source for data_set in train for source in data_set.sources] or None)
    evaluated = [source for data_set in tests for source in data_set.sources]
    c.set("data.eval", evaluated or c.get("val_set_size") or None, "val_set_size")
    c.copy_if_on("data.deduplicate", "dataset_exact_deduplication")
    _order(c, len(train))
    c.copy("preprocessing.global_max_sequence_length", "sequence_len", 512)
    _tokens(c)
    templates = {data_set.template for data_set in (*train, *tests) if data_set.template}
    if len(templates) > 1:
        c.refuse(section, "chat template for each data set", "Give all of them the same type and template.")
    if not templates:
        unused = "chat_template* train_on_inputs excess_length_strategy"
        c.not_needed("raw text has no chat template, and is all trained", unused)
        return
    strategies = {"drop": "drop", "truncate": "truncate", "raise": "error"}
    c.translate("preprocessing.overflow", "excess_length_strategy", strategies, "drop")
    if c.recipe["preprocessing.overflow"] != "truncate" and any(not data_set.template for data_set in train):
        c.set("preprocessing.split_documents", True)
    c.set_if_on("preprocessing.train_on", "everything", "train_on_inputs")
    _convert_template(c, templates.pop())


def _order(c: Conversion, data_sets: int) -> None:
    """Converts the order of the rows. Without curriculum_sampling, Axolotl's sampler shuffles them in any case."""
    is_ordered = c.get("curriculum_sampling") or (c.streams and c.get("shuffle_merged_datasets") is False)
    is_mixed = data_sets > 1 and (c.get("shuffle_merged_datasets", True) or c.get("shuffle_before_merging_datasets"))
    keys = ("curriculum_sampling", "shuffle_merged_datasets", "shuffle_before_merging_datasets")
    c.set("data.shuffle", None, *keys)
    if is_ordered and not is_mixed:
        c.set("data.shuffle", False)


def _tokens(c: Conversion) -> None:
    """Converts the added tokens, and records the special tokens that the tokenizer must agree with."""
    added = list(c.get("special_tokens.additional_special_tokens", []))
    if isinstance(c.get("tokens"), list):
        added += c.get("tokens")
        c.set("preprocessing.new_special_tokens", None, "tokens")
    c.set("preprocessing.new_special_tokens", added or None, "special_tokens.additional_special_tokens")
    for key in filter(c.get, ("special_tokens.eos_token", "special_tokens.bos_token")):
        c.special_tokens[key] = c.get(key)
    c.not_needed("the tokenizer's are used", "special_tokens.[beu]??_token")


def _template(c: Conversion, entry: Conversion) -> str:
    """Returns the data set's chat template, or else the config's."""
    template = entry.get("chat_template_jinja") or entry.get("chat_template")
    return str(template or c.get("chat_template_jinja") or c.get("chat_template", "tokenizer_default"))


def _convert_template(c: Conversion, template: str) -> None:
    """Sets the recipe's chat template from Axolotl's, which is a name, a path or Jinja text."""
    recipe_key = "preprocessing.chat_template"
    if template == _PLAIN:
        c.set(recipe_key, _PLAIN)
        c.not_needed("these rows' formats use no chat template", "chat_template*")
        return
    c.set(recipe_key, None, "chat_template", "chat_template_jinja")
    c.copy("preprocessing.chat_template_args", "chat_template_kwargs")
    if "{" in template:
        c.files[".jinja"] = template
        c.set(recipe_key, ".jinja")
    elif "." in template or "/" in template:
        c.set(recipe_key, c.place(template))
    elif template == "chatml":
        c.set(recipe_key, "chatml_tools")
    elif not template.startswith("tokenizer_default"):
        c.warn(
            "chat_template",
            f"the tokenizer's chat template is used instead of {template}; a base model may need a .jinja file",
        )


def _data_set(c: Conversion, key: str, trainer: str) -> _DataSet:
    """Converts the data set at `key`, and refuses it if any of its keys that are on is left over."""
    entry = c.under(key)
    is_train = not key.startswith("test")
    located = sources.locate(entry, c.get(key), is_train)
    columns, template = _format(c, entry, trainer, located[0])
    located = [source | columns | source for source in located]  # the path comes first, and its keys prevail
    reads_context = template != _PLAIN and not (trainer == "dpo" and entry.get("type") in _CHATS)
    found_by_name = ("system", "tools") if reads_context else ()
    sources.require_no_other_columns(entry, located[0], *found_by_name)
    entry.converted_to_data(*sources.PLACE_KEYS, is_train=is_train)
    entry.not_needed("ftcli finds a file's format from its extension", "ds_type")
    entry.not_needed("ftcli never runs a data set's loading script", "trust_remote_code", "preprocess_shards")
    entry.close()
    return _DataSet(located, template)


def _format(
    c: Conversion, entry: Conversion, trainer: str, source: dict[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """Returns the column keys for a data set's type, and its chat template."""
    kind = entry.get("type")
    if kind is None and entry.section.startswith("pretraining"):
        kind = "pretrain"
    if isinstance(kind, dict):
        custom = entry.under("type")
        if trainer == "sft":
            return _custom_instructions(custom, source), _PLAIN
        return _custom_preferences(custom, trainer), _PLAIN
    entry.converted_to_data("type")
    if kind in ("completion", "pretrain"):
        entry.converted_to_data("field", "text_column")
        return {"text": as_template(entry.get("field") or entry.get("text_column", "text"))}, None
    if kind == "alpaca":
        return _ALPACA, _PLAIN
    if kind in _CHATS or (kind is None and trainer == "grpo"):
        return _chat(entry, trainer), _template(c, entry)
    family, _, variant = str(kind).partition(".")
    if trainer != "sft" and family in ("chatml", "llama3") and variant in _KNOWN_COLUMNS:
        return {}, family
    if trainer == "sft" and kind is None:
        entry.refuse("type", "reader for rows of token ids, which a data set without a type has", "Give a type.")
    if trainer == "sft" or kind not in (None, "passthrough.default"):
        fix = "Write the format out under type, or use chat_template."
        entry.refuse("type", f"format {kind}, which is Python code there", fix)
    return {}, _PLAIN


def _chat(entry: Conversion, trainer: str) -> dict[str, Any]:
    """Converts the keys of a data set of conversations, and returns its column keys."""
    sources.require_usual_fields(entry, "message_field_role", "message_field_content")
    sources.require_usual_fields(entry, "message_property_mappings.role", "message_property_mappings.content")
    if entry.get("field_thinking") in ("reasoning_content", "reasoning", "thinking"):
        entry.not_needed("messages are read so anyway", "field_thinking")
    if entry.get("message_field_training") in ("train", "loss", "weight"):
        entry.not_needed("messages are read so anyway", "message_field_training")
    trained = set(entry.get("roles_to_train", ["assistant"]))
    if trained.intersection(_ROLES) != {"assistant"}:
        fix = "Write [assistant]. For every role, set train_on_inputs too."
        entry.refuse("roles_to_train", "training on these roles alone", fix)
    entry.only_as({"train_on_eos": "turn", "train_on_eot": "turn"})
    entry.not_needed("the template's field for reasoning is found", "template_thinking_key")
    entry.converted_to_data("roles_to_train chat_template chat_template_jinja field_messages field_tools")
    columns = {"messages": entry.get("field_messages"), "tools": entry.get("field_tools")}
    if trainer in ("dpo", "reward"):
        columns |= {side: as_template(entry.get(f"field_{side}")) for side in ("chosen", "rejected")}
        entry.converted_to_data("field_chosen", "field_rejected")
    roles = entry.under("roles")
    roles.converted_to_data(*_ROLES)
    return columns | {"roles": sources.unusual_roles({role: roles.get(role, []) for role in _ROLES})}


def _fields(custom: Conversion, *names: str) -> dict[str, str]:
    """Returns the template of each column that a custom format may use."""
    custom.converted_to_data(*(f"field_{name}" for name in names))
    return {name: str(as_template(custom.get(f"field_{name}", name))) for name in names}


def _column_template(custom: Conversion, key: str, default: str, fields: dict[str, str]) -> str:
    """Returns a custom format's Python format string as a column template."""
    custom.converted_to_data(key)
    try:
        return format_to_template(custom.get(key) or default, fields)
    except ValueError as error:
        fix = f"Use only the fields {', '.join(fields)}, and double other braces."
        custom.refuse(key, f"template for that: {error}", fix)


def _custom_preferences(custom: Conversion, trainer: str) -> dict[str, Any]:
    """Converts a custom format for pairs or labelled answers, and returns its column keys."""
    parts = ("prompt", "completion") if trainer == "kto" else ("prompt", "chosen", "rejected")
    fields = _fields(custom, "system", *parts)
    columns = {name: _column_template(custom, f"{name}_format", f"{{{name}}}", fields) for name in parts}
    if trainer == "kto":
        custom.converted_to_data("field_label")
        columns["label"] = custom.get("field_label", "label")
    return columns


def _custom_instructions(custom: Conversion, source: dict[str, Any]) -> dict[str, Any]:
    """Converts a custom format for instructions. Axolotl picks its parts by which of a row's cells are blank."""
    fields = _fields(custom, "system", "instruction", "input", "output")
    custom.converted_to_data("system_prompt")
    has_system = _cell_states(custom, source, "system")
    system = fields["system"]
    if has_system == {None}:  # no row has the field
        system = literal(custom.get("system_prompt", ""))
    opening = _column_template(custom, "system_format", "{system}", {"system": system})
    if not system or has_system == {False}:
        opening = ""
    elif len(has_system) > 1 and (opening != system or None in has_system):
        custom.refuse("system_format", "format for a system message that only some rows have", "Fill it in for all.")
    prompt_fields = {name: fields[name] for name in ("instruction", "input")}
    prompt = opening + _column_template(custom, "format", "{instruction} {input} ", prompt_fields)
    fallback = opening + _column_template(custom, "no_input_format", "{instruction} ", prompt_fields)
    if fields["input"] in prompt:
        return {"prompt": prompt, "fallback_prompt": fallback, "completion": fields["output"]}
    if prompt != fallback:
        has_input = _cell_states(custom, source, "input")
        if True not in has_input:
            prompt = fallback
        elif len(has_input) > 1:
            custom.refuse("format", "choice of format by an input that is not shown", "Make no_input_format the same.")
    return {"prompt": prompt, "completion": fields["output"]}


def _cell_states(custom: Conversion, source: dict[str, Any], name: str) -> set[bool | None]:
    """Returns the states of a field in the first rows: True for filled, False for blank, None for absent."""
    column = custom.get(f"field_{name}")
    survey = sources.try_survey(custom, source)
    if survey:
        values = (value_of(record, column or name) for record in survey.records)
        return {None if value is None else bool(value) for value in values}
    if column:
        custom.warn(THE_SECTION, f"the rows cannot be read, so they are taken to have a {name} field")
        return {True}
    custom.warn(THE_SECTION, f"the rows cannot be read, so they are taken to have no {name} field")
    return {None}
