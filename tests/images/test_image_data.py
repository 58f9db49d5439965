"""Every way of giving an image leads to the stock processor's tokens, and a bad one is a bad row."""

import base64
import functools
import http.server
import io
import itertools
import json
import struct
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
from conftest import ftcli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw, ImageOps
from toys import CHATML
from vision import ROWS, noise, save_vlm, stock_inputs, write_rows

from ftcli import Observer
from ftcli.build.data import prepare
from ftcli.data.images import pixels
from ftcli.data.images.file import ImageFile
from ftcli.data.images.ids import id_of, image_with, whole_images
from ftcli.data.images.pixels import decoded
from ftcli.errors import InputError
from ftcli.recipe.load import load_recipe

ASKED = "Where is my parcel?"
ANSWER = {"role": "assistant", "content": "The depot"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, save_vlm("qwen3_vl", folder)[1]


@pytest.fixture
def project(project, qwen):
    write_rows(project.folder)
    project.recipe |= {"base_model": str(qwen[0]), "data": {"train": "rows.jsonl"}}
    project.processor = qwen[1]
    return project


def said(result):
    return " ".join(result.output.split())


def expected_ids(project, row=ROWS[0]):
    return stock_inputs(project.processor, project.folder, row, row["answer"])["input_ids"][0].tolist()


def chat(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": ASKED}]}, ANSWER]}


def encoded():
    return base64.b64encode(Path("a.png").read_bytes()).decode()


SHAREGPT = [{"from": "human", "value": f"<image>{ASKED}"}, {"from": "gpt", "value": "The depot"}]
FORMS = {
    "markers": lambda: {"messages": [{"role": "user", "content": f"<image>{ASKED}"}, ANSWER], "images": ["a.png"]},
    "sharegpt": lambda: {"conversations": SHAREGPT, "image": "a.png"},
    "alpaca": lambda: {
        "instruction": f"<image>{ASKED}",
        "output": "The depot",
        "images": [str(Path("a.png").absolute())],
    },
    "empty part": lambda: chat({"type": "image"}) | {"images": [{"path": "a.png", "bytes": None}]},
    "path part": lambda: chat({"type": "image", "image": "a.png"}),
    "untyped part": lambda: chat({"image": f"file://{Path('a.png').absolute()}"}),
    "data url": lambda: chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded()}"}}),
    "input_image": lambda: chat({"type": "input_image", "image_url": f"data:image/png;base64,{encoded()}"}),
    "base64 source": lambda: chat({"type": "image", "source": {"type": "base64", "data": encoded()}}),
}


def assert_is_the_first_row(project):
    ((sequence,),) = (row["sequences"] for row in project.dump())
    assert sequence["input_ids"] == expected_ids(project)
    assert [Path(path).read_bytes() for path in sequence["images"]] == [Path("a.png").read_bytes()]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_stock_tokens(project, form):
    project.write_rows([FORMS[form]()])
    assert_is_the_first_row(project)


@pytest.mark.parametrize("kind", ["csv", "bytes", "image", "images", "dataset folder"])
def test_a_named_column_goes_before_the_text(project, kind):
    contents = Path("a.png").read_bytes()
    row = {"question": [ASKED], "answer": ["The depot"]}
    name = {"csv": "data/rows.csv", "dataset folder": "data"}.get(kind, "data/rows.parquet")
    Path("data").mkdir()
    if kind == "csv":
        Path(name).write_text(f"question,answer,scan\n{ASKED},The depot,../a.png\n")
    elif kind == "bytes":
        datasets.Dataset.from_dict(row | {"scan": [contents]}).to_parquet(name)
    else:
        feature = datasets.List(datasets.Image()) if kind == "images" else datasets.Image()
        value = {"bytes": contents, "path": "elsewhere.png"}
        rows = datasets.Dataset.from_dict(row | {"scan": [[value] if kind == "images" else value]})
        rows = rows.cast_column("scan", feature)
        rows.save_to_disk(name) if kind == "dataset folder" else rows.to_parquet(name)
    project.recipe["data"] = {"train": f"./{name}", "images": "scan"}
    assert_is_the_first_row(project)


def test_a_url_is_fetched_once_and_one_that_failed_is_tried_again(project):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=".")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/late.png?token=secret"
        project.write_rows([chat({"type": "image_url", "image_url": {"url": url}})])
        failure = said(project.run("preprocess", status=2))
        assert "rows.jsonl:1" in failure and "could not be fetched" in failure and "secret" not in failure
        Path("late.png").write_bytes(Path("a.png").read_bytes())
        assert_is_the_first_row(project)
        requests.clear()
        assert_is_the_first_row(project)
        server.shutdown()
    assert not requests


def saved(image, name="x.png", **options):
    image.save(name, **options)
    return np.asarray(decoded(ImageFile(Path(name), name)))


def test_images_come_out_as_a_viewer_shows_them(project):
    upright = noise(6, 4)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    assert np.array_equal(saved(upright.rotate(90, expand=True), exif=exif), upright)
    assert saved(Image.new("RGBA", (1, 1), (0, 0, 255, 0))).tolist() == [[[255, 255, 255]]]
    assert saved(Image.new("LA", (1, 1), (0, 128))).tolist() == [[[127, 127, 127]]]
    assert saved(Image.new("P", (1, 1), 0), "x.gif", transparency=0).tolist() == [[[255, 255, 255]]]
    assert saved(Image.new("L", (1, 1), 77)).tolist() == [[[77, 77, 77]]]
    assert saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "x.jpg")[0, 0] == pytest.approx([255, 0, 0], abs=2)
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert saved(deep)[0, :, 0].tolist() == saved(deep, "x.tiff")[0, :, 0].tolist() == [0, 100, 255]


RAMP = np.tile(np.linspace(0, 1, 64), (32, 1))


def with_corner(values, value, size=12):
    values = values.copy()
    values[:size, :size] = value
    return values


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        *((RAMP * white, np.float32) for white in (1, 255, 4095, 1e-4, 40, 3e38)),
        *((RAMP * white, np.uint16) for white in (255, 1023, 4095, 16383, 65535)),
        *((RAMP * white, np.int32) for white in (255, 65535, 2**31 - 1)),
        (RAMP * 2 - 1, np.float32),
        (RAMP * 30 + 270, np.float32),
        (RAMP * 4000 - 5000, np.int32),
        (RAMP * 500 + 65000, np.uint16),
        *((with_corner(RAMP * 255, gap), np.float32) for gap in (np.nan, np.inf, -np.inf, -9999, 3e38)),
        (with_corner(RAMP * 4095, 65535, size=1), np.uint16),
    ],
)
def test_a_deep_image_shows_its_picture_whatever_its_scale(tmp_path, values, kind):
    shown = saved(Image.fromarray(values.astype(kind)), str(tmp_path / "x.tiff"))
    assert shown[-1, :, 0] == pytest.approx(RAMP[-1] * 255, abs=1.5)


@pytest.mark.parametrize(
    ("values", "white"),
    [
        ((RAMP * 10000 + 30000).astype(np.uint16), 65535),
        (np.full((2, 2), 300, np.uint16), 65535),
        ((RAMP * 0.4).astype(np.float32), 1),
        ((RAMP * 1.1 - 0.05).astype(np.float32), 1),
    ],
)
def test_a_deep_image_that_its_types_scale_shows_keeps_that_scale(tmp_path, values, white):
    shown = saved(Image.fromarray(values), str(tmp_path / "x.tiff"))
    assert np.array_equal(shown[..., 0], (values * (255 / white)).round().clip(0, 255))


@pytest.mark.parametrize(("paper", "ink"), [(0, 1), (0, np.nan), (7e4, 8e4), (-9999, 5)])
def test_one_mark_on_a_flat_ground_stays_visible(tmp_path, paper, ink):
    values = with_corner(np.full((64, 64), paper, np.float32), ink, size=1)
    assert np.ptp(saved(Image.fromarray(values), str(tmp_path / "x.tiff"))) == 255


def deep_colour_png(values):
    """Writes what Pillow cannot: 16 bits for each colour."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_16_bit_colour_shows_its_picture_from_a_file_and_from_python(tmp_path, white):
    picture = np.stack([RAMP, 1 - RAMP, RAMP / 2], -1)
    (path := tmp_path / "x.png").write_bytes(deep_colour_png(picture * white))
    shown = decoded(ImageFile(path, "x.png"))
    assert np.asarray(shown) == pytest.approx(picture * 255, abs=1.5)
    with Image.open(path) as given_image:
        assert pixels.as_shown(given_image).tobytes() == pixels.as_shown(given_image).tobytes() == shown.tobytes()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("ink", "card", "background"),
    [("white", None, 0), ("#eee", None, 0), ("black", None, 255), ("black", "white", 255)],
)
def test_transparency_is_black_only_where_white_would_hide_the_picture(tmp_path, mode, ink, card, background):
    image = Image.new("RGBA", (60, 24))
    if card:
        ImageDraw.Draw(image).rounded_rectangle((2, 2, 57, 21), 4, fill=card)
    ImageDraw.Draw(image).text((6, 6), "SALE", fill=ink)
    shown = saved(image.convert(mode), str(tmp_path / "x.png"))
    assert shown[0, 0, 0] == background and np.ptp(shown) > 150


def directory(tags):
    """Writes EXIF's list of tags, each a type, a count and up to four bytes."""
    entries = (struct.pack("<HHI4s", tag, *tags[tag]) for tag in sorted(tags))
    return struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("odd", [{0x11A: (2, 3, b"72")}, {0x11A: (1, 1, b"H")}, {700: (4, 1, b"\7")}])
def test_an_odd_exif_tag_does_not_keep_a_picture_from_being_upright(tmp_path, kind, odd):
    tags = {0x112: (3, 1, b"\6"), 0x128: (3, 1, b"\3")} | odd  # a quarter turn, and centimetres
    path = tmp_path / f"x.{kind}"
    if kind == "tiff":
        layout = {256: 4, 257: 2, 258: 8, 262: 1, 273: 8, 279: 8}
        tags |= {tag: (3, 1, bytes([value])) for tag, value in layout.items()}
        path.write_bytes(b"II*\0\x10\0\0\0" + bytes(8) + directory(tags))
    else:
        noise(4, 2).save(path, exif=b"Exif\0\0II*\0\x08\0\0\0" + directory(tags))
    shown = decoded(ImageFile(path, path.name))
    assert shown.size == ImageOps.exif_transpose(shown).size == (2, 4)  # as a processor calls it


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_turned_as_pillow_turns_it(orientation):
    image = noise(4, 2)
    image.getexif()[0x112] = orientation
    assert pixels.as_shown(image) == ImageOps.exif_transpose(image)


def test_any_failure_of_pillow_names_the_file(project, monkeypatch):
    monkeypatch.setattr(Image.Image, "convert", lambda *_: [][0])
    with pytest.raises(pixels.ImageError, match=r"the image a\.png is damaged"):
        decoded(ImageFile(Path("a.png"), "a.png"))


def test_a_colour_profile_is_applied(project):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red : red + 4], profile[blue : blue + 4] = b"bXYZ", b"rXYZ"
    assert saved(Image.new("RGB", (1, 1), "red"), icc_profile=bytes(profile))[0, 0] == pytest.approx([0, 0, 255], abs=2)


BAD = {
    "the image gone.png does not exist": {"images": ["gone.png"]},
    "the image cut.png is damaged": {"images": ["cut.png"]},
    "rows.jsonl is not an image": {"images": ["rows.jsonl"]},
    "over the limit of 80 million pixels": {"images": ["huge.png"]},
    "processor refuses the image thin.png": {"images": ["thin.png"]},
    "not valid base64": {"images": ["data:image/png;base64,???"]},
    "images is not an image": {"images": [7]},
    "1 place for an image, and 2 images": {"images": ["a.png", "b.png"]},
    "1 place for an image, and 0 images": {"images": []},
    "the image pages.tiff has 2 pages": {"images": ["pages.tiff"]},
    "an <image> marker, and no images column": {"images": None},
    "0 places for an image, and 1 image": {"prompt": chat({"type": "image", "image": "b.png"})["messages"][:1]},
    "has video": {"prompt": "<video>What?", "images": [], "videos": ["a.mp4"]},
    "(input_audio)": {"prompt": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]},
    "an answer with an image": {"answer": [{"role": "assistant", "content": [{"type": "image", "image": "a.png"}]}]},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_a_bad_row_before_any_weights_load(project, cause, monkeypatch):
    monkeypatch.setattr("ftcli.build.placing.load_model", None)
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:900])
    noise(300, 1).save("thin.png")
    if "million" in cause:
        Image.new("1", (9000, 9000)).save("huge.png")
    noise(8, 8).save("pages.tiff", append_images=[noise(8, 8)])
    project.write_rows([ROWS[0], {name: value for name, value in (ROWS[0] | BAD[cause]).items() if value is not None}])
    project.recipe["data"]["images"] = "images" if cause.startswith("0 places") else None
    failure = said(project.run("train", status=2))
    assert "rows.jsonl:2: " in failure and cause in failure
    assert project.report("data.on_error=skip")["train"]["dropped"] == {"bad row": 1}


def test_the_cache_and_the_fingerprint_cover_the_images(project):
    project.write_rows(ROWS[:1])
    project.run("train")
    assert project.report()["train"]["sources"][0]["cached"]
    noise(40, 24, seed=9).save("a.png")
    assert not project.report()["train"]["sources"][0]["cached"]
    assert "data.train has other contents" in said(project.run("train", status=2))


def test_an_image_that_was_missing_is_found_and_a_copied_file_has_its_own(project):
    project.write_rows([ROWS[0], ROWS[0] | {"images": ["late.png"]}])
    assert project.report("data.on_error=skip")["train"]["used"] == 1
    noise(16, 16).save("late.png")
    assert project.report()["train"]["used"] == 2
    Path("copy").mkdir()
    Path("copy/rows.jsonl").write_bytes(Path("rows.jsonl").read_bytes())
    assert "a.png does not exist" in said(project.run("preprocess", "data.train=copy/rows.jsonl", status=2))


def test_the_dry_run_counts_and_shows_images_and_tells_them_apart(project):
    project.write_rows(ROWS)
    facts = project.report("--show", "rows.jsonl:1")
    placeholders = sum(expected_ids(project, row).count(project.processor.image_token_id) for row in ROWS)
    assert (facts["train"]["images"], facts["train"]["image_tokens"]) == (7, placeholders)
    assert facts["train"]["duplicates"] == facts["train"]["conflicting"] == 0
    assert "<|vision_start|>[15 image tokens]<|vision_end|>" in facts["examples"][0]["sequences"][0][0]["text"]
    frozen, trained = (project.report(f"trainer.train_vision={part}")["memory"] for part in ("none", "tower"))
    assert trained["activations"] > frozen["activations"] and trained["gradients"] > frozen["gradients"]


def test_questions_about_one_image_are_held_out_together(project):
    for number in range(10):
        noise(16, 16, number).save(f"{number}.png")
    project.write_rows([ROWS[0] | {"prompt": f"<image>{n % 4}?", "images": [f"{n // 4}.png"]} for n in range(40)])
    trained = [row["sequences"][0]["images"][0] for row in project.dump("data.eval=8")]
    assert (len(trained), len(set(trained))) == (32, 8)


@pytest.mark.parametrize(
    ("family", "limit", "before", "after"), [("qwen3_vl", 1024, 30, 12), ("idefics3", 1024, 20, 4)]
)
def test_max_image_pixels_bounds_the_tokens(project, family, limit, before, after):
    save_vlm(family, project.folder / "base")
    noise(200, 150).save("a.png")
    project.write_rows(ROWS[:1])
    limits = [f"preprocessing.max_image_pixels={value}" for value in ("null", limit)]
    assert [project.report("base_model=./base", one)["train"]["image_tokens"] for one in limits] == [before, after]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("base_model=TEXT", "rows.jsonl:1 has an image, and base_model takes only text"),
        ("base_model=./llava", "max_image_pixels has no effect"),
        ("trainer={type: gkd, teacher: ./llava}", "gkd cannot train on images"),
        ("preprocessing.chat_template=none", "no chat template"),
        ("preprocessing.chat_template=text.jinja", "the chat template writes 0 of <|image_pad|>"),
        ("data.train=text.jsonl", "max_image_pixels has no effect: no row has an image"),
    ],
)
def test_what_cannot_take_images_says_so(project, llama_folder, override, cause):
    save_vlm("llava", project.folder / "llava")
    Path("text.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    project.write_rows(ROWS)
    project.write_rows(ROWS[3:4], "text.jsonl")
    overrides = "preprocessing.max_image_pixels=2000", override.replace("TEXT", str(llama_folder))
    assert cause in said(project.run("preprocess", *overrides, status=2))


def test_a_column_that_no_row_has_a_place_for_is_left_out_with_a_warning(project, llama_folder):
    project.write_rows([{"prompt": ASKED, "answer": "yes", "image": "a.png"}])
    (warning,) = project.report(f"base_model={llama_folder}")["warnings"]
    assert "leaves out the columns image. To use images, set data.images" in warning


@pytest.mark.parametrize("overflow", ["truncate", "truncate_prompt"])
def test_a_length_limit_leaves_images_whole_and_untrained(project, overflow):
    turns = [("<image>One " * 2, "yes"), ("Two " * 9, "no"), ("Three?", "six")]
    messages = [
        {"role": r, "content": text} for turn in turns for r, text in zip(("user", "assistant"), turn, strict=True)
    ]
    project.write_rows([{"messages": messages, "images": ["a.png", "b.png"]}, {"messages": messages[4:]}])
    project.recipe["preprocessing"] = {"overflow": overflow, "train_on": "everything"}
    counts = set()
    for cap in (20, 36, 50, 85):
        for sequence in (
            s for row in project.dump(f"preprocessing.global_max_sequence_length={cap}") for s in row["sequences"]
        ):
            is_image = np.array(sequence["input_ids"]) == project.processor.image_token_id
            assert len(is_image) <= cap and not np.array(sequence["weights"])[is_image].any()
            counts.add(int(is_image.sum()))
    assert counts == ({0, 15, 30} if overflow == "truncate" else {0, 30})


@given(st.lists(st.sampled_from([[1], [2, 3], [-1, -1, 4, -1], [-2, -2]]), min_size=1), st.integers(0, 30))
def test_no_cut_falls_within_an_image(pieces, length):
    ids = np.concatenate(pieces)
    kept = ids[: whole_images(ids, length)]
    assert len(kept) <= length and (kept == -1).sum() % 3 == (kept == -2).sum() % 2 == 0
    assert (ids[:length] < 0).any() or len(kept) == len(ids[:length])


def test_two_images_never_have_one_id(monkeypatch):
    monkeypatch.setattr("ftcli.data.images.ids._BY_ID", {})
    files = [ImageFile(Path(letter), letter, known_digest="0" * 8 + letter) for letter in "abab"]
    ids = list(map(id_of, files))
    assert ids[:2] == ids[2:] and list(map(image_with, ids)) == files


def test_an_image_that_changes_during_a_run_is_an_error(project):
    image = ImageFile(Path("a.png"), "a.png")
    assert decoded(image).size == (40, 24)
    noise(40, 24, seed=9).save("a.png")
    with pytest.raises(pixels.ImageError, match="has changed"):
        decoded(image)


def test_rows_in_memory_may_hold_pillows_images(project):
    from ftcli import preprocess

    project.recipe["data"]["images"] = "scan"
    rows = [{"question": ASKED, "answer": "yes", "scan": Image.open(io.BytesIO(Path("a.png").read_bytes()))}]
    assert preprocess(project.save(), {"data.train": rows})["train"]["image_tokens"] == 15

    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:900])
    with Image.open("cut.png") as named, Image.open(io.BytesIO(Path("cut.png").read_bytes())) as unnamed:
        rows += [rows[0] | {"scan": named}, rows[0] | {"scan": unnamed}]
        with pytest.raises(InputError, match=r"(?s)train.jsonl:2: the image \S*cut.png is damaged.*train.jsonl:3: "):
            preprocess(project.save(), {"data.train": rows})


@pytest.mark.parametrize("rows", [[{"scan": "a.png", "question": ASKED, "answer": "yes"}], [FORMS["path part"]()]])
def test_init_finds_images_and_picks_a_vision_model(project, rows):
    project.write_rows(rows)
    ftcli("init", "rows.jsonl")
    recipe = Path("rows.yaml").read_text()
    assert "SmolVLM" in recipe and "max_image_pixels" in recipe and ('images: "scan"' in recipe) == ("scan" in rows[0])


@pytest.mark.slow
def test_text_needs_no_pillow_and_images_say_what_to_install(project):
    program = "import sys; sys.modules['PIL'] = None; from ftcli.cli.app import main; main()"
    command = [sys.executable, "-c", program, "train", project.save(), "--overwrite"]
    project.write_rows(ROWS[3:4])
    assert subprocess.run(command, capture_output=True).returncode == 0
    project.write_rows(ROWS)
    assert "'.[vision]'" in subprocess.run(command, capture_output=True, text=True).stderr
    assert json.loads((project.output / "run.json").read_text())["has_images"] is False


def test_shuffling_by_image_visits_every_row_and_keeps_an_images_rows_together(project):
    for number in range(6):
        noise(16, 16, number).save(f"{number}.png")
    project.write_rows(
        [ROWS[0] | {"prompt": f"<image>{n}?", "images": [f"{n % 6}.png"]} for n in range(18)] + ROWS[3:4]
    )
    order = prepare(load_recipe(Path(project.save()), ["data.shuffle=by_image"]), Observer())[1].order
    epochs = [order.rows_in(epoch).tolist() for epoch in (0, 1)]
    assert epochs[0] != epochs[1]
    for rows in epochs:
        assert sorted(rows) == list(range(19))
        assert len(list(itertools.groupby(row % 6 if row < 18 else None for row in rows))) == 7


def test_json_that_only_mentions_images_stays_text(project, llama_folder):
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {}}]}
    result = {"role": "tool", "content": [{"type": "image", "url": "found.png"}, {"image": "nginx"}]}
    project.write_rows([{"messages": [*chat()["messages"][:1], call, result, ANSWER | {"content": [{"image": "x"}]}]}])
    facts = project.report(f"base_model={llama_folder}", "preprocessing.chat_template=chatml_tools")
    text = "".join(span["text"] for span in facts["examples"][0]["sequences"][0])
    assert "found.png" in text and '[{"image": "x"}]' in text


def test_a_source_without_the_column_is_warned_of_and_a_repeated_image_is_given_once(project):
    project.write_rows([FORMS["path part"]() | {"scan": "a.png"}])
    project.write_rows([{"prompt": ASKED, "answer": "yes", "img": "a.png"}], "other.jsonl")
    project.recipe["data"] |= {"images": "scan", "eval": "other.jsonl"}
    assert_is_the_first_row(project)
    assert "No row of other.jsonl has an image in a column scan" in project.report()["warnings"]


def test_a_processors_template_is_taken_over_one_for_text_alone(project):
    save_vlm("qwen3_vl", base := project.folder / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": (base / "chat_template.jinja").read_text()}))
    (base / "chat_template.jinja").unlink()
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": CHATML}))
    project.recipe["base_model"] = "./base"
    project.write_rows(ROWS[:1])
    assert_is_the_first_row(project)
