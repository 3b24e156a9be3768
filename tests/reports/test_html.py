import base64
import re

import numpy as np
import pytest
from browser import asked_of

from parity.reports import html, html_pictures
from parity.reports.format import printable
from parity.verdict.result import Departure, Judgement, Operation


@pytest.fixture
def browse(tmp_path):
    return lambda report, script, *how, **more: asked_of(html.render(report), script, tmp_path, *how, **more)


def test_the_page_opens_on_the_verdict_the_cause_and_the_first_bad_tap(browse, failing):
    first, marks, maps, worst, after_clicks = browse(
        failing,
        """const seen = [texts("header")[0], [all(".dot").length, all(".cross").length],
             all("canvas.map").length, texts(".worst td").slice(0, 2)];
           const shown = [0, 3, 4, 5, 6].map((index) => {
             all("rect.tap")[index].dispatchEvent(new Event("click"));
             return texts(".detail")[0];
           });
           return [...seen, shown];""",
    )
    assert re.match(r"✕FAIL.*2 of 3 cases.*LayerNorm epsilon.*block_1_out", first)
    assert (marks, maps, worst) == ([2, 5], 3, ["12", "7"])
    assert ["NaN or Inf" in text for text in after_clicks] == [False, True, False, False, False]
    assert ["no picture" in text for text in after_clicks] == [False, False, True, False, True]


@pytest.mark.parametrize("width", [1100, 380])
def test_a_departure_is_drawn_with_its_two_sides_beside_each_other(browse, failing, width):
    product, gelu = (
        Operation("ADD", (60, 32), "port.c:40", differs=False),
        Operation("GELU", (60, 32), "port.c:41", "in block"),
    )
    theirs = [
        Operation("linear", (60, 32), "model.py:7", differs=False),
        Operation("gelu", (60, 32), "model.py:8"),
    ]
    failing.cases[1].departures = [
        Departure("the tanh form", [product, gelu], theirs, gelu, theirs[1], ["x"], ["block_1_out"], 0.003)
    ]
    script = """const boxes = all(".sides .blamed").map((box) => box.getBoundingClientRect());
        return [texts(".sides .blamed"), texts(".sides .agrees").length, texts(".departure figcaption")[0],
                boxes[0].right <= boxes[1].left, page.documentElement.scrollWidth <= frames[0].innerWidth];"""
    blamed, agreeing, caption, *layout = browse(failing, script, width)
    assert (blamed, agreeing, layout) == (
        ["GELU60 x 32port.c:41, in block", "gelu60 x 32model.py:8"],
        2,
        [True, True],
    )
    assert "moves the output by 0.30%" in caption


def test_users_text_stays_text(browse, marked_up):
    found = browse(marked_up, """return [all("#mine").length, texts("h2")[0], texts("option")];""")
    assert found[:2] == [0, printable(marked_up.command)]
    assert f"{printable(marked_up.command)}: FAIL" in found[2]


def test_a_gates_page_draws_profiles_and_fits_a_phone_in_the_dark(browse, failing):
    case = failing.cases[1]
    case.tensors, case.profiles = {}, {"block_1_out": (np.full(60, 1e-3), np.zeros(32))}
    charts, text, overflow, background = browse(
        failing,
        """return [all(".detail svg").length, texts(".detail")[0],
             page.documentElement.scrollWidth - page.documentElement.clientWidth,
             getComputedStyle(page.body).backgroundColor];""",
        width=360,
        flags=["--blink-settings=preferredColorScheme=0"],
    )
    assert (charts, overflow) == (2, 0)
    assert "no heat map" in text
    assert max(map(int, re.findall(r"\d+", background))) < 64


def test_the_page_loads_nothing(failing):
    assert not re.search(r"\bsrc=|<link|@import|url\(|href=\"[^#]", html.render(failing))


@pytest.mark.parametrize(("cases", "drawn"), [(1, 77), (12, 400)])
def test_a_deep_model_fits_in_5_mb(case_of, cases, drawn):
    page = html.render(Judgement([case_of("deep", 77, (200, 160))] * cases))
    assert len(page.encode()) < 5_000_000
    assert page.count('"maps":') >= drawn


def test_one_wrong_value_survives_pooling(case_of):
    def spike(value):
        value[1499, 0] += 1e-3
        return value

    maps = html_pictures.picture(case_of("a", 1, (1500, 384), {0: spike}), "block_0_out", 1500)["maps"]
    error = np.frombuffer(base64.b64decode(maps["error"]), np.uint8).reshape(maps["grid"])
    assert np.argwhere(error > 127).tolist() == [[len(error) - 1, 0]]
