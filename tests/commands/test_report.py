"""The HTML page."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from conftest import ROWS, ftcli
from hypothesis import given
from hypothesis import strategies as st

from ftcli import evaluate, report
from ftcli.commands.report import page as charts

HOSTILE = '<script src="//a.invalid/x"></script><img src=x onerror="a()">'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    @property
    def curves(self):
        return [[tuple(map(float, p.split(","))) for p in a["points"].split()] for t, a in self.tags if t == "polyline"]


def test_the_page_has_the_losses_the_data_and_the_answers_as_text_and_loads_nothing(project):
    project.write_rows([{"text": HOSTILE, "category": HOSTILE}], "<b>.jsonl")
    project.write_rows([*ROWS, ROWS[0]])
    project.run("train", "data.eval=<b>.jsonl", f"data.system={HOSTILE}")
    evaluate("run", sampling={"max_new_tokens": 2})
    page = Page(report("run"))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "b"}
    assert not any(attributes.keys() & {"src", "href"} for _, attributes in page.tags)
    assert page.texts.count(HOSTILE) == 3 and {"exact_match", "<b>.jsonl"} <= set(page.texts)
    assert any("1 train rows repeat" in text for text in page.texts)
    (_, first), (_, second), (_, third) = page.curves[1]
    a, b, c = (line["loss"] for line in project.metrics())
    assert (second - first) / (third - first) == pytest.approx((b - a) / (c - a), abs=0.02)


def test_several_runs_show_only_the_keys_that_differ(project):
    project.run("train", "output_dir=a/run")
    project.run("train", "output_dir=b/run", "optimizer.learning_rate=0.25", "adapter.r=3")
    page = Page(json.loads(ftcli("report", "a/run", "b/run", "--json").stdout)["report"])
    assert {"a/run", "b/run", "optimizer.learning_rate", "0.25", "adapter.r"} <= set(page.texts)
    assert not {"trainer.batch_size", "output_dir"} & set(page.texts)


def test_a_run_in_progress_and_an_earlier_format(project, root):
    shutil.copytree(root / "tests/stored/format-1/run", "run")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"split": "train", "st')
    assert max(map(len, Page(report("run")).curves)) == 2
    Path("run/metrics.jsonl").unlink()
    assert "No step has been logged yet." in Page(report("run")).texts
    Path("mine.html").write_text("mine")
    assert "--overwrite" in ftcli("report", "run", "-o", "mine.html", status=2).stderr
    assert "is not a run" in ftcli("report", "run", ".", status=2).stderr
    assert Path("mine.html").read_text() == "mine"


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=9), st.sampled_from([1, 300]))
def test_every_point_is_inside_its_chart(values, repeats):
    chart = charts.chart("x", [charts.Series(0, "train", list(enumerate(values * repeats)))])
    assert len(chart.series[0].points) <= 400 and 2 <= len(chart.y_ticks) <= 7
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in chart.series[0].points)
