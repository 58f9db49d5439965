"""Files to conversations: text as written, and faults by file, line and field."""

import json

import pytest

from ftcli.data.conversation import read_conversations
from ftcli.data.readers import DataError
from ftcli.recipe.schema import Data

TEMPLATES = {"prompt": "{text}", "completion": "{category}"}


@pytest.fixture
def read(tmp_path):
    def read(name, content, keys=TEMPLATES, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = Data(train={"path": tmp_path / name, **options}, **keys)
        return [(row.source, *(m.content for m in row.messages)) for row in read_conversations(data.train, data)]

    return read


def test_csv_cells_are_never_converted(read):
    labels = ["None", "NA", "null", "0", "007", "1.10", "2026-01-05", " padded "]
    rows = read("a.csv", "text,category\n" + "".join(f"q,{label}\n" for label in labels))
    assert [row[2] for row in rows] == labels


def test_json_values_keep_their_spelling(read):
    values = ["42", "0", "2.50", "1e3", "true", '{"é": [1.0, null]}']
    rows = read("a.jsonl", "".join(f'{{"text": "q", "category": {value}}}\n' for value in [*values, "null", "NaN"]))
    assert [row[2] for row in rows] == [*values, "", ""]


def test_a_record_is_named_by_the_line_that_it_starts_on(read):
    rows = read("a.csv", 'text,category\n"two\nlines",x\n\n,\nlast,"a ""b"", c"\n')
    assert rows == [("a.csv:2", "two\nlines", "x"), ("a.csv:6", "last", 'a "b", c')]


@pytest.mark.parametrize(
    "content",
    [
        '\ufefftext;category\r\n"Café, 3; 4";à\r\n;\r\n',
        "text\tcategory\nCafé, 3; 4\tà".encode("utf-16"),
        'Export, March,\n,\n Text ,CATEGORY,\n"Café, 3; 4",à,\n',
        'category, text\nà, "Café, 3; 4"\n',
        'id,category,text\r7,à,"Café, 3; 4"\r',
    ],
)
def test_csv_as_spreadsheets_save_it(read, content):
    assert [row[1:] for row in read("a.csv", content)] == [("Café, 3; 4", "à")]


def test_another_encoding_is_named_not_guessed(read):
    content = "text,category\nplain,x\nCafé,x\n".encode("cp1252")
    with pytest.raises(DataError, match=r"(?s)a\.csv:3: .*encoding: cp1252"):
        read("a.csv", content)
    assert read("a.csv", content, encoding="cp1252")[1][1] == "Café"


def test_templates_substitute_and_never_evaluate(read):
    row = json.dumps({"a": {"b": "{text}"}, "text": "T", "list": ["x", "y"], "Full name": "N"})
    keys = {
        "system": 'Reply {"k": 1} {}',
        "prompt": "{a.b} {list.1} {full_name} {text!r} {1+1}",
        "completion": "{text}",
    }
    assert read("a.jsonl", row, keys) == [("a.jsonl:1", 'Reply {"k": 1} {}', "{text} y N {text!r} {1+1}", "T")]
    with pytest.raises(DataError, match=r"no column text\.__class__"):
        read("a.jsonl", row, TEMPLATES | {"prompt": "{text.__class__}"})


def test_known_shapes_need_no_templates(read):
    messages = [{"role": "user", "content": [{"type": "text", "text": "q"}]}, {"role": "assistant", "content": "a"}]
    assert read("a.jsonl", json.dumps({"messages": messages}), {}) == [("a.jsonl:1", "q", "a")]
    assert read("a.txt", json.dumps({"log": messages}), {"messages": "log"}, format="jsonl") == [("a.txt:1", "q", "a")]
    assert read("a.csv", "system,prompt,completion\ns,q,a\n,q,a", {}) == [
        ("a.csv:2", "s", "q", "a"),
        ("a.csv:3", "q", "a"),
    ]


def test_a_system_column_and_message_lists_in_cells_reach_the_conversation(read):
    cell = '"[{""role"": ""assistant"", ""content"": ""a""}]"'
    assert read("a.csv", f"system,prompt,answer\ns,[1],{cell}", {"completion": "{answer}"}) == [
        ("a.csv:2", "s", "[1]", "a")
    ]


def test_a_column_with_punctuation_in_its_name(read):
    content = "text,Body (EN),category\nq,b,a"
    with pytest.raises(DataError, match=r"Write \{body_en\}"):
        read("a.csv", content, TEMPLATES | {"prompt": "{text}: {Body (EN)}"})
    assert read("a.csv", content, TEMPLATES | {"prompt": "{text}: {body_en}"})[0][1] == "q: b"


GOOD = '{"text": "q", "category": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"text": "q\n', "a.jsonl:2: is not valid JSON"),
        ("a.jsonl", GOOD + "[1]", "a.jsonl:2: is not a JSON object"),
        ("a.jsonl", GOOD + '{"text": "q", "categroy": "a"}', "a.jsonl:2: has no column category"),
        ("a.jsonl", '{"text": "q", "text": "r", "category": "a"}', "a.jsonl:1: has the field text twice"),
        ("a.jsonl", '{"text": "\\ud83d", "category": "a"}', "a.jsonl:1: text holds half of a character"),
        ("a.jsonl", "[" * 100_000, "a.jsonl:1: is nested too deeply"),
        ("a.jsonl", "\n", "a.jsonl: has no rows"),
        ("a.csv", "", "a.csv: has no rows"),
        ("a.csv", "text,category\n", "a.csv: has no rows"),
        ("a.csv", "text,category\nq,a\nwell, q,a\n", "a.csv:3: has 3 cells"),
        ("a.csv", "text,category\nq,a\nq\n", "a.csv:3: has no column category"),
        ("a.csv", 'text,category\nq,a\n"q,a\nq,a\n', "a.csv:3: has a stray double quote"),
        ("a.csv", "text,text,category\nq,r,a\n", "a.csv:1: has two columns named text"),
        ("a.csv", "Text,Text,category\nq,r,a\n", "a.csv:1: has two columns named Text"),
        ("a.tsv", 'text\tcategory\n"Never\ta\nfine\tb\n15"\tc\n', "a.tsv:2: has a stray double quote"),
        ("a.xlsx", "PK", "a.xlsx: is not a CSV or JSON Lines file"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_by_place_and_cause(read, name, content, message):
    with pytest.raises(DataError) as error:
        read(name, content)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "narrator", "content": "x"}, "role narrator"),
        ({"role": "assistant", "content": "x", "tool_calls": [{}]}, "tool_calls"),
        ({"role": "assistant", "content": "x", "reasoning_content": "y"}, "reasoning_content"),
        ({"role": "assistant", "content": "x", "weight": 0.5}, "weight"),
        ({"role": "user", "content": [{"type": "image"}]}, "not text"),
        ({"role": "user", "text": "x"}, "no content"),
    ],
)
def test_what_cannot_reach_the_tokens_is_refused(read, message, expected):
    with pytest.raises(DataError, match=rf"a\.jsonl:1: messages\[0\] .*{expected}"):
        read("a.jsonl", json.dumps({"messages": [message]}), {})
