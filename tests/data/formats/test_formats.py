"""Records to conversations: the known shapes, and templates over columns."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import TEMPLATES, interpret

from ftcli.data.formats.conversation import Call, Document
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import DataError, Record
from ftcli.data.sources.files import Reading
from ftcli.data.sources.reading import find, read_all
from ftcli.recipe.data import Columns, Source


def said(fields, **keys):
    return [(message.role, message.content, message.weight) for message in interpret(fields, **keys).messages]


def message(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, ANSWERED = message("user", "q"), message("assistant", "a")
PLAIN = [("user", "q", None), ("assistant", "a", 1)]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": [ASKED, ANSWERED]}, "messages"),
        ({"Messages": json.dumps([ASKED, ANSWERED])}, "messages"),
        ({"messages": [message("User", [{"type": "text", "text": "q"}]), ANSWERED | {"tool_calls": None}]}, "messages"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "tools": ""}, "ShareGPT"),
        ({"instruction": "q", "input": "", "output": "a", "text": "all of it"}, "Alpaca"),
        ({"instruction": "q", "context": None, "response": "a", "category": "x"}, "Dolly"),
        ({"prompt": "q", "completion": "a", "system": ""}, "prompt and completion"),
        ({"prompt": [ASKED], "completion": [ANSWERED]}, "prompt and completion"),
        ({"prompt": "q", "completion": ANSWERED}, "prompt and completion"),
        ({"prompt": str([ASKED]), "completion": str([ANSWERED])}, "prompt and completion"),
        (
            {"messages": [message("user", [{"text": "q"}]), message("assistant", {"type": "text", "text": "a"})]},
            "messages",
        ),
        ({"messages": [message("user", ["", {"type": "text", "text": "q"}]), ANSWERED]}, "messages"),
        ({"Question": "q", "Answer ": "a"}, "question and answer"),
        ({"input": "q", "output": "a"}, "input and output"),
    ],
)
def test_a_known_shape_needs_no_keys(fields, name):
    assert said(fields) == PLAIN
    assert RecordParser(Columns()).data_format(Record("a", 1, fields)).name == name


def test_alpacas_input_system_and_history_reach_the_conversation():
    row = {"system": "s", "history": [["q", "a"]], "instruction": "Sort", "input": "b a", "output": 0}
    assert said(row) == [("system", "s", None), *PLAIN, ("user", "Sort\n\nb a", None), ("assistant", "0", 1)]
    assert said(row | {"better": "1"}, completion="{better}")[-2:] == [
        ("user", "Sort\n\nb a", None),
        ("assistant", "1", 1),
    ]


def test_text_is_raw_only_where_nothing_suggests_a_task():
    assert interpret({"text": "once", "url": "x"}) == Document("rows.jsonl:7", "once")
    assert interpret({"a": "x", "b": "y"}, text="{a}: {b}").text == "x: y"
    for other in ("category", "instruction", "output"):
        with pytest.raises(DataError, match=r"(?s)no data format.*data\.text"):
            interpret({"text": "once", other: "x"})


def test_columns_that_compete_need_a_key():
    with pytest.raises(DataError, match=r"(?s)answer, solution.*data\.completion"):
        interpret({"problem": "q", "solution": "long", "answer": "a"})
    assert said({"problem": "q", "solution": "long", "answer": "a"}, completion="{answer}") == PLAIN


def test_templates_substitute_and_never_evaluate():
    row = {"a": {"b": "{text}"}, "text": "T", "list": ["x", "y"], "Full name": "N"}
    keys = {
        "system": 'Reply {"k": 1} {}',
        "prompt": "{a.b} {list.1} {full_name} {text!r} {1+1}",
        "completion": "{text}",
    }
    assert [text for _, text, _ in said(row, **keys)] == ['Reply {"k": 1} {}', "{text} y N {text!r} {1+1}", "T"]
    with pytest.raises(DataError, match=r"no column text\.__class__"):
        interpret(row, **keys | {"prompt": "{text.__class__}"})
    assert said({"log": {"turns": [ASKED, ANSWERED]}}, messages="log.turns") == PLAIN


def test_a_column_with_punctuation_in_its_name():
    row = {"text": "q", "Body (EN)": "b", "category": "a"}
    with pytest.raises(DataError, match=r"Write \{body_en\}"):
        interpret(row, **TEMPLATES | {"prompt": "{text}: {Body (EN)}"})
    assert said(row, **TEMPLATES | {"prompt": "{text}: {body_en}"})[0][1] == "q: b"


TOOL = {"name": "look", "description": "d", "parameters": {"type": "object", "properties": {}}}
CALLS = [{"name": "look", "arguments": {"key": 1}}, {"name": "find", "arguments": {}}]
RESULTS = [message("tool", "r1"), message("tool", "r2")]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [ASKED, {"role": "assistant", "tool_calls": CALLS}, *RESULTS], "functions": [TOOL]},
        {
            "messages": [
                ASKED,
                message("assistant", None)
                | {"tool_calls": [{"function": c | {"arguments": json.dumps(c["arguments"])}} for c in CALLS]},
                *RESULTS,
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        {
            "conversations": [
                {"from": "human", "value": "q"},
                *({"from": "function_call", "value": json.dumps(call)} for call in CALLS),
                *({"from": "observation", "value": result["content"]} for result in RESULTS),
            ],
            "tools": json.dumps([TOOL]),
        },
    ],
)
def test_tool_calls_are_the_same_in_every_form(fields):
    row = interpret(fields)
    _, calling, *results = row.messages
    assert row.tools == [{"type": "function", "function": TOOL}]
    assert (calling.role, calling.content, calling.weight) == ("assistant", "", 1)
    assert calling.calls == (Call("call00000", "look", {"key": 1}), Call("call00001", "find", {}))
    assert [(m.content, m.name, m.call_id) for m in results] == [
        ("r1", "look", "call00000"),
        ("r2", "find", "call00001"),
    ]


def test_parquet_does_not_give_a_call_the_other_calls_arguments(tmp_path):
    calls = [{"name": "look", "arguments": {"key": 1}}, {"name": "find", "arguments": {"what": "x"}}]
    rows = [{"messages": [ASKED, {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    source = Source(path=tmp_path / "a.parquet")
    records = read_all(find(source, False), Reading(source, frozenset()))
    found = [RecordParser(source).parse(record).messages[1].calls[0].arguments for _, record in records]
    assert found == [call["arguments"] for call in calls]


@pytest.mark.parametrize(
    "answer",
    [
        *(ANSWERED | {key: "hm"} for key in ("reasoning_content", "reasoning", "thinking")),
        message("assistant", [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]),
    ],
)
def test_reasoning_under_any_name(answer):
    last = interpret({"messages": [ASKED, answer]}).messages[-1]
    assert (last.reasoning, last.content) == ("hm", "a")


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (message("narrator", "x"), "role narrator"),
        ({"content": "x"}, "no role"),
        ("x", "not an object"),
        (message("assistant", "x", tool_calls=[{}]), "no name"),
        (message("assistant", "x", tool_calls=[{"name": "f", "arguments": '{"a": '}]), "not a JSON object"),
        (message("assistant", "x", weight=-1), "weight -1"),
        (message("user", [{"type": "video"}]), "not text"),
        ({"role": "user", "text": "x"}, "no content"),
    ],
)
def test_what_cannot_reach_the_tokens_is_refused(item, expected):
    with pytest.raises(DataError, match=rf"rows\.jsonl:7: messages\[0\].* .*{expected}"):
        interpret({"messages": [item]})


@pytest.mark.parametrize(
    "answer",
    [
        '{"from": "bot", "value": 12, "unit": "kg"}',
        '{"role": "assistant", "content": "yo"}',
        '[{"name": "Ann", "role": "developer"}]',
        '[{"from": "Oslo", "value": "3"}]',
        "[]",
    ],
)
def test_an_answer_in_json_is_text(answer):
    assert said({"prompt": "q", "completion": answer})[-1] == ("assistant", answer, 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [ASKED], "completion": [message("asistant", "a")]}, "role asistant"),
        ({"prompt": f"[{ASKED}\n {ANSWERED}]", "completion": "a"}, "prompt is not a list"),
        ({"question": "q", "Answer": "a", "answer": "b"}, "columns Answer, answer"),
        ({"messages": [ASKED, ANSWERED] * 1001}, "limit of 2,000 messages"),
    ],
)
def test_what_is_nearly_a_known_shape_is_refused(fields, words):
    with pytest.raises(DataError, match=words):
        interpret(fields)


def test_what_may_be_absent_and_what_is_left_out():
    assert said({"prompt": [ASKED], "completion": []}) == PLAIN[:1]
    assert interpret({"messages": [ASKED, ANSWERED]}, tools="t").tools is None
    assert said({"system": [{"text": "s"}], "messages": []}) == [("system", "s", None)]
    row = Record("a", 1, {"text": "q", "category": "a", "id": 1, "system": "s", "tools": []})
    assert RecordParser(Columns(**TEMPLATES)).data_format(row).unused == ("system", "tools")
