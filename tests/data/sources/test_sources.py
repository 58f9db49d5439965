"""Files to records: text as written however it was saved, and faults by file, line and field."""

import bz2
import datetime
import decimal
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import TEMPLATES, rows_of

from ftcli.data import records
from ftcli.data.records import DataError
from ftcli.data.sources import json_files, tables, text
from ftcli.data.sources.local import in_folder
from ftcli.recipe.data import Source

ROWS = [{"text": 'Café, "3"; 4\nmore', "category": "007"}, {"text": "NA", "category": "à"}]
EXPECTED = [tuple(row.values()) for row in ROWS]
CSV = 'text,category\n"Café, ""3""; 4\nmore",007\nNA,à\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, keys=TEMPLATES, **options):
        if content is not None:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return rows_of(tmp_path / name, keys, **options)

    return read


def texts(rows):
    return [row[1:] for row in rows]


def test_csv_cells_are_never_converted(read):
    labels = ["None", "NA", "null", "0", "007", "1.10", "2026-01-05", " padded ", "long " * 100_000]
    rows = read("a.csv", "text,category\n" + "".join(f"q,{label}\n" for label in labels))
    assert [row[2] for row in rows] == labels


def test_json_values_keep_their_spelling(read):
    values = ["42", "0", "2.50", "1e3", "true", '{"é": [1.0, null]}']
    rows = read("a.jsonl", "".join(f'{{"text": "q", "category": {value}}}\n' for value in [*values, "null", "NaN"]))
    assert [row[2] for row in rows] == [*values, "", ""]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", CSV.encode("utf-16-be")),
        ("a.csv", CSV.encode("utf-32")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", 'sep=;\ntext;category\n"Café, ""3""; 4\nmore";007\n;\n\nNA;à'),
        ("a.csv", 'Export, March,\n,\n Text ,CATEGORY,\n"Café, ""3""; 4\nmore",007,\nNA,à,\n'),
        ("a.csv", 'category, text\n007, "Café, ""3""; 4\nmore"\ncategory, text\nà, NA'),
        ("a.txt", 'text\tcategory\n"Café, ""3""; 4\nmore"\t007\nNA\tà'.encode("utf-16")),
        ("A.CSV.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("a.csv", gzip.compress(CSV.encode("utf-16"), mtime=0)),
        ("a.jsonl.bz2", bz2.compress(LINES.encode(), 1)),
        ("a.json.xz", lzma.compress(json.dumps(ROWS).encode())),
        ("a.jsonl", "\n" + LINES.replace("\n", "\r\n\r\n\ufeff")),
        ("a.jsonl", LINES.encode("cp1252")),
        ("a.jsonl", LINES.replace("\n", ",\n")),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("a.json", json.dumps({"version": 1, "tags": ["a"], "data": ROWS})),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_as_people_save_it_gives_the_clean_files_rows(read, name, content):
    assert texts(read(name, content)) == EXPECTED


def test_a_row_is_named_by_its_first_line_or_else_its_number(read):
    assert [row[0] for row in read("a.csv", CSV + "\n,\nlast,x")] == ["a.csv:2", "a.csv:4", "a.csv:7"]
    assert [row[0] for row in read("a.json", json.dumps(ROWS, indent=1))] == ["a.json:2", "a.json:6"]
    assert [row[0] for row in read("a.json", json.dumps(ROWS))] == ["a.json:1", "a.json:2"]


values = st.recursive(st.text(max_size=9) | st.integers() | st.booleans(), lambda inner: st.lists(inner, max_size=3))


@given(st.lists(values, min_size=1, max_size=5), st.sampled_from([None, 1]), st.integers(4, 40), st.booleans())
def test_json_is_read_alike_wherever_a_block_ends(tmp_path_factory, answers, indent, block, wrapped):
    rows = [{"text": "q", "category": answer} for answer in answers]
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    path.write_text(json.dumps({"n": 12345, "rows": rows} if wrapped else rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", block)
        found = [row[2] for row in rows_of(path, TEMPLATES)]
    assert found == [a if isinstance(a, str) else json.dumps(a, ensure_ascii=False) for a in answers]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        *[("Привет", "cp1251"), ("błąd", "cp1250"), ("čas", "cp1250"), ("こんにちは", "shift_jis")],
        *[(word, "cp1252") for word in ("mañana", "perché è così", "très", "Größe", "smørrebrød på")],
    ],
)
def test_one_word_is_enough_to_guess_an_encoding(read, word, encoding):
    assert read("a.csv", f"text,category\nplain,x\n{word},x\n".encode(encoding))[1][1] == word


def test_a_named_encoding_overrides_the_guess(read):
    assert read("a.csv", "text,category\ncafé,x\n".encode("mac_roman"), encoding="mac_roman")[0][1] == "café"


def test_a_key_settles_what_is_ambiguous(read):
    assert texts(read("a.csv", "text~category\na,b~c", separator="~")) == [("a,b", "c")]
    content = json.dumps({"train": ROWS, "test": ROWS[:1]})
    with pytest.raises(DataError, match="field: train"):
        read("a.json", content)
    assert texts(read("a.json", content, field="test")) == EXPECTED[:1]
    assert texts(read("a.dat", LINES, format="jsonl")) == EXPECTED


@pytest.mark.parametrize("key", ["sheet", "field", "config", "split", "revision"])
def test_a_key_that_the_source_has_no_use_for_is_an_error(read, key):
    with pytest.raises(DataError, match=f"{key} has no effect"):
        read("a.csv", CSV, **{key: "x"})


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_gives_what_its_cells_show(read, tmp_path):
    cells = [
        (7, "000", "007"),
        (2.5, "0.00", "2.50"),
        (0.125, "0%", "13%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (0.1 + 0.2, "General", "0.3"),
        (42, "General", "42"),
        (1234567, '#,##0,"K"', "1,235K"),
        (2500000, '0.0,,"M"', "2.5M"),
        (21341234, "00000-0000", "02134-1234"),
        (0.5, "#%", "50%"),
        (1.5, "0.0#", "1.5"),
        (1500, "0.00E+00", "1500"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 1, 5), "dd/mm/yyyy", "2026-01-05"),
        ("two_x000D_\nlines", "General", "two\nlines"),
    ]
    rows = [["Export"], [], [None, "Text ", "Category"], *([None, "q", value] for value, _, _ in cells)]
    book = workbook(tmp_path / "a.xlsx", Notes=[["About", "this"]], Rows=rows)
    for line, (_, style, _) in enumerate(cells, 4):
        book["Rows"].cell(line, 3).number_format = style
    book["Rows"].merge_cells("B4:B6")
    book.save(tmp_path / "a.xlsx")
    assert read("a.xlsx") == [(f"a.xlsx:{line}", "q", shown) for line, (_, _, shown) in enumerate(cells, 4)]


@pytest.mark.parametrize(("value", "words"), [("#N/A", "is the error #N/A"), ("=A2", "is a formula with no saved")])
def test_a_cell_with_no_value_is_a_fault_only_where_it_is_used(read, tmp_path, value, words):
    workbook(tmp_path / "a.xlsx", Rows=[["text", "category", "note"], ["q", "a", value], ["q", value]])
    with pytest.raises(DataError, match=f"a.xlsx:3: category {words}"):
        read("a.xlsx")


def test_several_sheets_with_the_columns_need_the_key(read, tmp_path):
    workbook(tmp_path / "a.xlsx", May=[["text", "category"], ["q", "5"]], June=[["text", "category"], ["q", "6"]])
    with pytest.raises(DataError, match=r"(?s)May, June.*sheet: May"):
        read("a.xlsx")
    assert texts(read("a.xlsx", sheet="june")) == [("q", "6")]


def test_parquet_arrow_and_saved_data_sets(read, tmp_path):
    import datasets

    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    labelled = datasets.Dataset.from_list(ROWS).class_encode_column("category")
    labelled.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=labelled, test=labelled.select([1])).save_to_disk(tmp_path / "both")
    assert [texts(read(name)) for name in ("a.parquet", "a.arrow", "saved", "both")] == [EXPECTED] * 4
    assert texts(read("both", split="test")) == texts(read("both", evaluation=True)) == EXPECTED[1:]
    with pytest.raises(DataError, match="one of train, test"):
        read("both", split="dev")


def test_typed_columns_become_their_text(read, tmp_path):
    columns = {
        "a": pa.array([0.1], pa.float32()),
        "b": [decimal.Decimal("2.50")],
        "c": [datetime.date(2026, 1, 5)],
        "d": [float("nan")],
        "e": [{"x": None}],
        "image": [b"\xff\xd8"],
        "late": pa.array([2**62], pa.timestamp("ms")),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert texts(read("a.parquet", keys={"prompt": "{a} {b}", "completion": "{c}{d}{e.x}"})) == [
        ("0.1 2.50", "2026-01-05")
    ]
    with pytest.raises(DataError, match=r"a\.parquet:1: image holds bytes"):
        read("a.parquet", keys={"prompt": "{image}", "completion": "{a}"})


def test_globs_and_folders(read):
    for name in ("b.csv", "a.csv", ".hidden.csv"):
        read(f"in [1]/{name}", f"text,category\n{name},x")
    read("in [1]/README.md", "About", {})
    assert [row[:2] for row in read("in [1]")] == [("a.csv:2", "a.csv"), ("b.csv:2", "b.csv")]
    assert read("in [1]/*.csv") == read("in [1]")
    with pytest.raises(DataError, match="matches no file"):
        read("in [1]/*.tsv")


def test_a_folder_never_gives_its_test_split_to_training(read):
    for name in ("train-0.csv", "train-1.csv", "test.csv"):
        read(f"set/{name}", f"text,category\n{name},x")
    assert [row[1] for row in read("set")] == ["train-0.csv", "train-1.csv"]
    assert [row[1] for row in read("set", evaluation=True)] == ["test.csv"]


def test_plain_text_is_one_document_or_one_per_line(read, monkeypatch):
    assert read("a.txt", "one\r\n\r\ntwo\r\n", {}) == [("a.txt:1", "one\n\ntwo\n")]
    assert read("a.txt", None, {}, format="lines") == [("a.txt:1", "one"), ("a.txt:3", "two")]
    monkeypatch.setattr(text, "_BLOCK", 8)
    monkeypatch.setattr(text, "_PIECE", 8)
    whole = "".join(f"line {number}\n" for number in range(1, 10))
    pieces = read("a.txt", whole, {})
    assert len(pieces) > 3 and "".join(piece for _, piece in pieces) == whole
    assert all(piece.startswith(f"line {place.partition(':')[2]}") for place, piece in pieces)


GOOD = '{"text": "q", "category": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '{"text": "q\n', "a.jsonl:2: is not valid JSON"),
        ("a.jsonl", GOOD + "[1]", "a.jsonl:2: is not a JSON object"),
        ("a.jsonl", GOOD + '{"text": "q", "categroy": "a"}', "a.jsonl:2: has no column category"),
        ("a.jsonl", '{"text": "q", "text": "r", "category": "a"}', "a.jsonl:1: has the field text twice"),
        ("a.jsonl", '{"text": "\\ud83d", "category": "a"}', "a.jsonl:1: text holds half of a character"),
        ("a.jsonl", "[" * 100_000, "a.jsonl:1: is nested over 100 deep"),
        ("a.jsonl", '{"text": ' + "[" * 100 + "]" * 100 + "}", "a.jsonl:1: is nested over 100 deep"),
        ("a.jsonl", LINES.encode() + b'{"text": "\xe9", "category": "a"}', "a.jsonl:3: holds bytes that are not text"),
        ("a.jsonl", "\n", "a.jsonl: has no rows"),
        ("a.json", "[" * 100_000, "a.json:1: is nested over 100 deep"),
        ("a.json", f"[\n{GOOD},\n{GOOD}{GOOD}]", "a.json:5: is not valid JSON"),
        ("a.json", f"[\n{GOOD}", "it ends too soon"),
        ("a.json", "[]", "a.json: has no rows"),
        ("a.json", '{"text": {"0": "q"}, "category": {"0": "a"}}', "one object of columns"),
        ("a.json", '{"text": ["q", "r"], "category": ["a", "b"], "id": 1}', "one object of columns"),
        ("a.csv", "", "a.csv: has no rows"),
        ("a.csv", "text,category\n", "a.csv: has no rows"),
        ("a.csv", "text,category\nq,a\nwell, q,a\n", "a.csv:3: has 3 cells"),
        ("a.csv", "text,category\nq,a\nq\n", "a.csv:3: ends after 1 cells, before the column category"),
        ("a.csv", 'text,category\nq,a\n"q,a\nq,a\n', "a.csv:3: has a stray double quote"),
        ("a.csv", "text,text,category\nq,r,a\n", "a.csv:1: has two columns named text"),
        ("a.csv", "Text,Text,category\nq,r,a\n", "a.csv:1: has two columns named Text"),
        ("a.tsv", 'text\tcategory\n"Never\ta\nfine\tb\n15"\tc\n', "a.tsv:2: has a stray double quote"),
        ("a.csv", b"PK\x03\x04\x14\x00", "is not a csv file"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], "a.csv.gz: is damaged"),
        ("a.xlsx", "PK", "a.xlsx: is damaged"),
        ("a.parquet", "PAR1", "a.parquet: is damaged"),
        ("a.xls", "old", "Save it as .csv, .xlsx"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_by_place_and_cause(read, name, content, message):
    with pytest.raises(DataError) as error:
        read(name, content)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("name", "start", "more"),
    [("a.jsonl", GOOD + '{"text": "', "x"), ("a.json", '[\n{"text": "', "x"), ("a.csv", 'text\n"', "x\n")],
)
def test_an_endless_row_is_refused_at_the_limit(read, monkeypatch, name, start, more):
    for module in (records, text, json_files, tables):
        monkeypatch.setattr(module, "MAX_RECORD", 2 << 20)
    with pytest.raises(DataError, match=f"{name}:2: is over the limit"):
        read(name, gzip.compress((start + more * (6 << 20)).encode(), 1))


@pytest.mark.parametrize(
    ("names", "trained", "warned"),
    [
        (["training.csv", "validation.csv", "test.csv"], ["training.csv"], False),
        (["data.csv", "test.csv"], ["data.csv"], False),
        (["train.csv", "train_test_split/test.csv"], ["train.csv"], False),
        (["train_tickets.csv", "dev_tools.csv"], ["train_tickets.csv"], True),
        (["train.txt", "test.txt"], ["train.txt"], False),
        (["a.txt", "test_drive.txt"], ["a.txt", "test_drive.txt"], False),
    ],
)
def test_which_files_of_a_folder_are_trained(tmp_path, names, trained, warned):
    found = in_folder(tmp_path, names, Source(path=tmp_path), evaluation=False)
    assert ([file.name for file in found.files], bool(found.warnings)) == (trained, warned)


def test_a_table_inside_a_cell_is_not_the_header(read):
    cell = "A table:\nQuestion|Answer|Context\nwhy|because|so"
    assert texts(read("a.csv", f'text\n"{cell}"\n', {})) == [(cell,)]
    assert texts(read("a.csv", f'prompt,completion\nq,"{cell}"\n', {})) == [("q", cell)]


def test_tab_separated_text(read):
    assert texts(read("a.txt", "prompt\tcompletion\r\nq\ta".encode("utf-16"), {})) == [("q", "a")]
    assert texts(read("a.tsv", 'text\tcategory\n"Jaws" is a film\t"', quoted=False)) == [('"Jaws" is a film', '"')]


def test_a_sheet_with_more_columns_does_not_hide_the_others(read, tmp_path):
    workbook(tmp_path / "a.xlsx", May=[["question", "answer"]], June=[["question", "answer", "context"]])
    with pytest.raises(DataError, match="May, June"):
        read("a.xlsx", keys={})


def test_a_nested_null_in_parquet_is_kept(read, tmp_path):
    pq.write_table(pa.Table.from_pylist([{"text": "q", "category": [{"a": None, "b": 1}]}]), tmp_path / "a.parquet")
    assert texts(read("a.parquet")) == [("q", '[{"a": null, "b": 1}]')]


@pytest.mark.parametrize(
    ("encoding", "row"),
    [("cp1250", ("Nemám čas na čekání", "zpoždění")), ("cp1251", ("Где моя карта?", "доставка"))],
)
def test_an_older_encoding_is_guessed_and_named(project, encoding, row):
    (project.folder / "old.csv").write_text("text,category\n" + ",".join(row) + "\n", encoding)
    assert texts(rows_of(project.folder / "old.csv", TEMPLATES)) == [row]
    assert encoding[-4:] in project.run("preprocess", "data.train=old.csv").output
    named = project.run("preprocess", f"data.train={{path: old.csv, encoding: {encoding}}}")
    assert "is not UTF-8" not in named.output


def test_a_document_with_bars_is_not_taken_for_the_header(read):
    documents = ["First document.", "Second.", "image | text | audio", "one | two | three"]
    assert texts(read("a.csv", "\n".join(["text", *documents]), keys={})) == [(one,) for one in documents]


@pytest.mark.parametrize("keys", [TEMPLATES, {}])
def test_a_short_last_line_is_blamed_on_that_line(read, keys):
    header = "text,category" if keys else "prompt,completion"
    with pytest.raises(DataError, match=r"a\.csv:3: ends after 1 cells"):
        read("a.csv", f"{header}\nq,a\nWhere is m", keys=keys)


def with_sheet_edited(path, old, new):
    book = openpyxl.Workbook()
    for row in (["text", "category"], [12345, "a"]):
        book.active.append(row)
    book.save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as plain, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as edited:
        for name in plain.namelist():
            edited.writestr(name, plain.read(name).replace(old, new))


def test_a_small_file_that_unpacks_to_too_much_is_refused_in_little_memory(read, tmp_path):
    with_sheet_edited(tmp_path / "cell.xlsx", b"12345", b"1" * 100_000_000)
    with_sheet_edited(tmp_path / "row.xlsx", b'<row r="2"', b'<row r="2000000000"')
    (tmp_path / "blank.jsonl.gz").write_bytes(gzip.compress(b"\n" * 10_000_000) * 100)
    tracemalloc.start()
    for name, words in (("cell.xlsx", "a cell"), ("row.xlsx", "2,000,000,000"), ("blank.jsonl.gz", "blank lines")):
        with pytest.raises(DataError, match=words):
            read(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
