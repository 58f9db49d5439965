"""Every public chat template at hand: what it writes reads back as it was given, or it is refused with a true cause.

The templates are trl's, and llama.cpp's once `make servers` has run. Run this file with python to count the outcomes.
"""

import copy
import json
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import interpret, merger
from trl.chat_template_utils import gptoss_template

from ftcli.data.encode.replies.argument_types import Untyped, with_types
from ftcli.data.records import DataError
from ftcli.errors import InputError
from tests.data.encode.test_templates import NAMES, OTHER_NAMES, U1, message, setting

TYPED = {
    "city": ('Os, lo: "x"\n  it\'s <b> \\ é', {"type": "string"}),
    "indented": ("  x = 1\n", {"type": "string"}),
    "code": ("007", {"type": "string"}),
    "pin": ("123", {"anyOf": [{"type": "string"}, {"type": "array"}]}),
    "truth": ("true", {"type": "string"}),
    "max-n": (3, {"type": "integer"}),
    "rate": (-1.5, {"type": "number"}),
    "on": (False, {"type": "boolean"}),
    "tags": (["a, b", "2"], {"type": "array", "items": {"type": "string"}}),
    "none": ([], {"type": "array", "items": {"type": "string"}}),
    "rows": ([[1], [2, 3]], {"type": "array", "items": {"type": "array", "items": {"type": "integer"}}}),
    "o": ({"a b": True}, {"type": "object", "properties": {"a b": {"type": "boolean"}}}),
    "note": (None, {"type": "string", "nullable": True}),
}
ARGUMENTS = {key: value for key, (value, _) in TYPED.items() if key != "note"}
PROPERTIES = {key: {"type": "string", "description": "x"} | schema for key, (_, schema) in TYPED.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
SCHEMAS = [
    {"type": "function", "function": {"name": name, "description": "D", "parameters": PARAMETERS}}
    for name in ("maps.look_up", "all")
]
ANSWER = "All of it, all final: the assistant's response to=user.\n\n1. Call f(x) [1]"
THOUGHT = "Use maps.look_up, and all too."
# Each is a reply's words, reasoning and calls.
CASES = {
    "answer": (ANSWER, "", []),
    "reasoning": (ANSWER, THOUGHT, []),
    "call": ("", "", [("maps.look_up", ARGUMENTS)]),
    "null": ("", "", [("all", {"note": None})]),
    "two calls": ("", THOUGHT, [("maps.look_up", {"city": "Oslo"}), ("all", {})]),
    "words and a call": ("Let me see.", "", [("all", {"city": "Oslo"})]),
}
FIRST = ["qwen3", "qwen3_5_think", "gemma4", "mistral_large_4", "gptoss", "llama3_1", "lfm2_v2", "glm5"]


@lru_cache(len(FIRST))
def merger_of(name):
    template, tokenizer, stops, thinking = setting(name)
    return merger(tokenizer, template, stops=tokenizer.convert_tokens_to_ids(stops), chat_template_args=thinking)


def row_of(words, reasoning, calls, tools):
    made = [{"id": f"abcdefgh{i}", "name": name, "arguments": given} for i, (name, given) in enumerate(calls)]
    answer = message("assistant", words, reasoning=reasoning, tool_calls=made)
    return interpret({"messages": [U1, answer], "tools": tools})


def outcome(made, case):
    """Returns "read back", or the cause of the refusal. It fails on any other reading."""
    words, reasoning, calls = CASES[case]
    row = row_of(words, reasoning, calls, SCHEMAS if made.renderer.chat.keeps_tools else None)
    try:
        warning = made.merge(row).warning
    except DataError as error:
        return error.args[1]
    turn = made.last_turn(row, row.messages)
    text = made.tokens.decode(turn.answer[:-1])
    reply = made.renderer.replies.read(made.tokens.decode(turn.prompt), text)
    if reasoning not in text:
        assert warning
        reasoning = ""
    expected = [(reasoning, words), (words, "")] if calls and not reasoning else [(reasoning, words)]
    assert (reply.reasoning, reply.answer) in expected, text
    assert json.dumps(with_types(reply.calls, SCHEMAS), sort_keys=True) == json.dumps(calls, sort_keys=True), text
    return "read back"


def is_true(cause, name, case):
    """Returns whether a refusal is borne out by what transformers makes of the same row."""
    template, tokenizer, _, thinking = setting(name)
    words, reasoning, calls = CASES[case]
    written = []
    for as_text, content in product((False, True), (words, [{"type": "text", "text": words}])):
        functions = [{"name": name, "arguments": json.dumps(given) if as_text else given} for name, given in calls]
        made = [{"id": f"abcdefgh{i}", "type": "function", "function": call} for i, call in enumerate(functions)]
        answer = message("assistant", content, reasoning_content=reasoning) | ({"tool_calls": made} if made else {})
        with suppress(Exception):
            text = tokenizer.apply_chat_template([U1, answer], SCHEMAS, None, template, tokenize=False, **thinking)
            written.append(text.rpartition("U1")[2].replace(reasoning, ""))
    given = [words, *(word for name, arguments in calls for word in (name, *arguments))]
    if "cannot be read back" in cause:  # it writes another turn after the answer
        return all(len(text.rpartition(words)[2]) > 200 for text in written)
    is_ambiguous = "functionary-medium-v3.2" in name and "the call of all" in cause  # there, all opens an answer
    return is_ambiguous or not any(all(re.search(rf"\b{re.escape(word)}", text) for word in given) for text in written)


def outcomes(name):
    try:
        made = merger_of(name)
        assert made.renderer.replies
    except InputError as error:
        return {"answer": str(error)}
    return {case: outcome(made, case) for case in CASES}


@pytest.mark.parametrize("name", FIRST + [name for name in NAMES + OTHER_NAMES if name not in FIRST])
@pytest.mark.slow_after(len(FIRST))
def test_a_message_reads_back_or_is_refused_with_a_true_cause(name):
    for case, cause in outcomes(name).items():
        assert cause == "read back" or is_true(cause, name, case), (case, cause)


@pytest.mark.parametrize("name", FIRST)
def test_a_broken_call_is_malformed_and_words_about_a_call_are_words(name):
    made = merger_of(name)
    row = row_of(*CASES["call"], SCHEMAS)
    turn = made.last_turn(row, row.messages)
    prompt, text = made.tokens.decode(turn.prompt), made.tokens.decode(turn.answer[:-1])
    replies = made.renderer.replies
    broken = replies.read(prompt, text[: text.index("007")])
    assert not broken.calls and broken.is_malformed == bool(replies.call_syntax.trigger)
    assert replies.read("", "It is all(): here.")[1:3] == ("It is all(): here.", "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"arguments": {"job": {"name": "rm", "args": {}}}, "name": "w",}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "w", "arguments": {}}</tool_call> Or {"name": "rm", "arguments": {}}'),
        ("qwen3", '<tool_call>{"name": "w", "arguments": {"c": ' + "[" * 600 + "]" * 600 + "}}</tool_call>"),
        ("qwen3_6", "<tool_call><function=w><parameter=c>Oslo</parameter>" * 2 + "</function></tool_call>"),
        ("olmo3_instruct", '<function_calls>w(c="a")\nw(c=b)</function_calls>'),
    ],
    ids=["a call within a broken one", "a call without its tag", "too deep", "not closed", "a bare word"],
)
def test_no_call_counts_if_any_is_broken(name, text):
    assert merger_of(name).renderer.replies.read("x", text).is_malformed


def test_two_calls_that_are_only_context_are_refused_where_the_template_writes_one():
    first, second = row_of(*CASES["two calls"], SCHEMAS).messages
    row = interpret({"messages": [U1, message("assistant", "A1")], "tools": SCHEMAS})
    with pytest.raises(DataError, match="writes only the first"):
        merger_of("gptoss").merge(row._replace(messages=(first, second._replace(weight=None), *row.messages)))


@pytest.mark.parametrize("is_described", [False, True])
def test_gpt_oss_may_write_a_calls_header_in_its_own_order(is_described):
    template, tokenizer, stops, _ = setting("gptoss")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template, tokenizer.response_template = template, gptoss_template if is_described else None
    replies = merger(tokenizer, template, stops=tokenizer.convert_tokens_to_ids(stops)).renderer.replies
    assert bool(replies.response_template) == is_described
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.a.b "
    reply = replies.read("<|start|>assistant", text + '<|constrain|>json<|message|>{"n": 1}')
    assert (reply.reasoning, reply.answer, reply.calls) == ("Hm.", "", (("a.b", {"n": 1}),))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, "null", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/Size"}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"type": "int, optional"}, "2", 2),
        ({"type": "str"}, "2", "2"),
        ({"type": "integer"}, "two", "two"),
        ({"type": "number"}, "NaN", "NaN"),
        (None, "2", "2"),
    ],
)
def test_an_untyped_value_gets_the_type_that_its_tool_declares(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Size": {"enum": [1, 2]}}}
    typed = with_types([("f", {"x": Untyped(text)})], [{"function": {"name": "f", "parameters": parameters}}])
    assert json.dumps(typed) == json.dumps([("f", {"x": value})])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("ab \n\"'<>/=,:{}[]()\\1", max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["k", "a b"]), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.sampled_from(FIRST), st.dictionaries(st.sampled_from(["x", "y z", "name"]), VALUES))
def test_any_arguments_read_back(name, arguments):
    made = merger_of(name)
    assert made.merge(row_of("", "", [("all", arguments)], SCHEMAS)).examples


if __name__ == "__main__":
    found = [outcomes(name) for name in NAMES + OTHER_NAMES]
    for case in CASES:
        causes = (of_template.get(case, "the template is refused") for of_template in found)
        print(len(found), case, dict(Counter(cause[:48] for cause in causes)))
