import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from asr_recipe.evaluate.charts import LatticePicture, lattice_chart, line_chart
from asr_recipe.evaluate.latency import Latency
from asr_recipe.evaluate.report import ReportData, SetResults, write_report
from asr_recipe.evaluate.scoring import score
from asr_recipe.text.policy import TextConfig


class Page(HTMLParser):
    def __init__(self, path, data):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        write_report(path, data)
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_every_section_shows_its_figures(tmp_path):
    result = score({"u": "a b c d", "v": "e f"}, {"u": "a x c", "v": "e f g"}, TextConfig())
    latencies = {"greedy": Latency(4, 0.1, 0.2, 0.3, None)}
    test_set = SetResults("test", {"greedy": result}, {"u": "ann", "v": "bo"}, {"u": 2.0, "v": 99.0}, latencies)
    history = [{"step": 1, "train/loss": 2.0}, {"step": 2, "train/loss": math.nan, "dev/loss": 1.0, "dev/wer": 50}]
    lattice = LatticePicture("u", ["▁A"], np.eye(2), np.zeros(2, int), 2)
    page = Page(tmp_path / "report.html", ReportData("exp", [test_set], ["train-other-500"], history, lattice))
    for expected in [
        "Partial corpus.| Missing: train-other-500",
        "test|greedy|50.00|50.00 to 50.00|50.00|1|1|1|6|2",
        "test|greedy|4|100|200|300|–",
        "u: 2 wrong, 4 in the reference|A|B|X|C|D|–",
        "Said|Recognised|Times|B|X|1",
        "2 to 4 s|1|4|50.00|60 s or more|1|2|50.00",
        "ann|1|4|50.00",
    ]:
        assert expected in page.text
    assert page.tags.count("svg") == 3


def test_a_perfect_score_alone_is_a_report(tmp_path):
    test_set = SetResults("test", {"greedy": score({"u": "a"}, {"u": "a"}, TextConfig())})
    page = Page(tmp_path / "report.html", ReportData("exp", [test_set]))
    assert "No errors" in page.text and "Partial" not in page.text and "svg" not in page.tags


def test_users_text_stays_text(tmp_path):
    text = '"><script>$body</script>'
    result = score({text: text, text + "2": "a"}, {text: "<img/src=x>"}, TextConfig("keep", "keep"))
    test_set = SetResults(text, {text: result}, {text: text}, {}, {text: Latency(1, 0, 0, 0, 0)})
    lattice = LatticePicture(text, [text], np.eye(2), np.zeros(2, int), 2)
    data = ReportData(text, [test_set], [text], [{"step": 1, f"{text}/{text}": 1}], lattice)
    page = Page(tmp_path / "report.html", data)
    assert not {"script", "img"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert text in page.texts


def test_size_does_not_grow_with_the_data(tmp_path):
    references = {f"u{i}": f"a{i} b{i}" for i in range(3000)} | {"long": "word " * 20_000}
    result = score(references, {name: f"x{name}" for name in references}, TextConfig())
    test_set = SetResults("test", {"greedy": result}, {name: name for name in references})
    history = [{"step": step, "train/loss": 1 / step} for step in range(1, 20_000)]
    lattice = LatticePicture("u", ["A"] * 300, np.full((301, 800), 0.5), np.zeros(800, int), 5)
    write_report(tmp_path / "report.html", ReportData("exp", [test_set], [], history, lattice))
    assert (tmp_path / "report.html").stat().st_size < 250_000


@pytest.mark.parametrize("values", [[0], [5, 5], [1e-5, 0.04], [-3, 2], [1, 1000], [0.1, 0.3], [7e6, 9e6]], ids=str)
def test_points_lie_inside_the_picture_with_higher_values_above(values):
    svg = ElementTree.fromstring(line_chart("loss", {"train": list(enumerate(values))}))
    _, _, width, height = map(float, svg.get("viewBox").split())
    x, y = np.array(re.split("[ ,]", svg.find("polyline").get("points")), float).reshape(-1, 2).T
    assert ((x > 0) & (x < width) & (y > 0) & (y < height)).all()
    assert (np.sign(np.diff(y)) == -np.sign(np.diff(values))).all()


def test_the_lattice_shades_the_occupied_nodes_and_outlines_the_band():
    occupancy = np.array([[1, 0.25, 0], [0, 0.75, 0], [0, 0, 1]])
    svg = ElementTree.fromstring(lattice_chart(LatticePicture("u", "AB", occupancy, np.array([0, 0, 1]), 2)))
    cells = {path.get("d").split("h")[0]: float(path.get("opacity")) for path in svg.find(".//g[@class='cells']")}
    assert cells == {"M0 0": 1, "M1 0": 0.25, "M1 1": 0.75, "M2 2": 1}
    assert svg.find(".//path[@class='band']").get("d") == "M0 0V0h1V0h1V1h1V3h-1V2h-1V2h-1z"
