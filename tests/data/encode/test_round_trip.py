"""Every public chat template at hand: what it writes reads back as it was given, or it is refused with a true cause.

The templates are trl's, and llama.cpp's once `make servers` has run. Run this file with python to count the outcomes.
"""

import json
import sys
from collections import Counter

import pytest
from reading import interpret, merger

from ftcli.data.encode.argument_types import with_types
from ftcli.data.records import DataError
from ftcli.errors import InputError
from tests.data.encode.test_templates import NAMES, OTHER_NAMES, U1, message, setting

TYPED = {
    "city": ('Os, lo: "x"\n  it\'s <b> \\ é', {"type": "string"}),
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


def outcomes(name):
    try:
        made = merger_of(name)
        assert made.renderer.replies
    except InputError as error:
        return dict.fromkeys(CASES, str(error).splitlines()[0])
    return {case: outcome(made, case) for case in CASES}
