"""`acdc show --html`, in a real browser."""

import json
import re
from itertools import pairwise
from pathlib import Path

import hosts
import kit
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper

from acdc.cli.main import main

STEP = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] w = {3, 4}> {
    [read] old = acdc.Read(v)  [write] = acdc.AssignAdd(v, x)
    [scale] p = Mul(old, w)  [bend] y = Softsign(p) }"""
LOGGED = """g (float[2] x) => (float[2] y) {
    [first] a = my.Log(x)  [second] b = my.Log(x)  [sum] y = Add(a, b) }"""
HOSTILE = {  # and how each is shown
    "</script><script>window.hacked = 1</script>": None,
    '"><img src=x onerror="window.hacked = 1">': None,
    "<!--<script>'`${window.hacked = 1}` $facts &amp;": None,
    "line\u2028break\n": "line\\u2028break\\n",
    "turned\u202earound": "turned\\u202earound",
    "שכבה ראשונה/طبقة": None,
    "__proto__": None,
    "long" * 5000: None,
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def show(model, flags="", exit_code=0):
    onnx.save(model, "model.onnx")
    result = CliRunner().invoke(main, f"show model.onnx {flags}".split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def facts_of(model, flags=""):
    show(model, f"--html page.html {flags}")
    return json.loads(re.search('id="facts">(.*?)</script>', Path("page.html").read_text())[1])


def chain(names):
    model = kit.parse("g (float[2] x) => (float[2] y) { }")
    values = ["x", *(f"{name}.out" for name in names[:-1]), "y"]
    for name, source, result in zip(names, values, values[1:], strict=False):
        model.graph.node.append(helper.make_node("Tanh", [source], [result], name))
    return model


@pytest.fixture(scope="module")
def browser():
    with hosts.chromium("--disable-gpu") as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a model's page, which must neither fail nor ask for anything else."""
    tab, troubles = browser.new_page(viewport={"width": 1280, "height": 800}), []
    tab.on("pageerror", troubles.append)
    tab.on("console", lambda message: troubles.append(message.text))
    tab.on("request", lambda sent: sent.url.endswith("page.html") or troubles.append(sent.url))

    def opened(model, flags=""):
        show(model, f"--html page.html {flags}")
        tab.goto(Path("page.html").absolute().as_uri())
        return tab

    yield opened
    tab.close()
    assert not troubles


def selected(tab):
    return tab.locator("#details .name").first.text_content()


def find(tab, name):
    tab.keyboard.press("/")
    tab.keyboard.insert_text(name)
    tab.keyboard.press("Enter")


def test_each_pass_accounts_for_its_nodes():
    passes = facts_of(kit.parse(STEP), "--grad y --deny Softsign")["passes"]
    for before, after in pairwise(passes):
        added, removed = (sum(dict(after[side]).values()) for side in ("added", "removed"))
        assert after["nodes"] == before["nodes"] + added - removed
    assert {step["name"]: step["removed"] for step in passes}["denylist"] == [["Softsign", 1]]
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "page.html"]


def test_gradient_nodes_stay_marked_when_they_are_replaced():
    model = kit.parse("g (float[2] x) => (float[2] y) { h = Sin(x)  y = Softsign(h) }")
    facts = facts_of(model, "--grad y --wrt x --deny Softsign")
    last = [facts["boxes"][index] for index in facts["stages"][-1]]
    makers = {box["outputs"][0][0]: box for box in last if "terminal" not in box}
    assert makers["x_grad"].get("gradient") and not makers["y"].get("gradient")


def test_raising_the_opset_does_not_count_as_replacing_every_node():
    model = kit.parse("g (float[2] x) => (float[2] y) { h = Abs(x)  y = Exp(h) }", opset=9)
    assert not any(
        "Abs" in dict(s["removed"]) for s in facts_of(model, "--grad y --wrt x")["passes"]
    )


def test_a_failure_leaves_the_page_and_the_model_as_they_were():
    Path("page.html").write_text("earlier")
    assert "nothing" in show(chain(["a"]), "--html page.html --grad nothing", 2)
    assert "the model itself" in show(chain(["a"]), "--html model.onnx", 2)
    assert "--grad needs --html" in show(chain(["a"]), "--grad y", 2)
    assert Path("page.html").read_text() == "earlier"


def test_without_flags_it_marks_effects_open_orders_and_denied_ops(visit):
    Path("acdc.toml").write_text('[policy]\ndeny = ["Add"]\n[effects."my::Log"]\nwrites = ["log"]')
    tab = visit(kit.parse(LOGGED))
    assert tab.locator(".box.denied").all_inner_texts() == ["Add\ndenied\nsum"]
    assert tab.locator("path.loose.tip").count() == 1
    tab.locator(".box.effect", has_text="second").click()
    assert "write after write of 'log' (not enforced yet)" in tab.inner_text("#details")
    assert tab.locator("#passes").is_hidden()


def test_with_flags_it_shows_edges_gradients_and_each_pass(visit):
    tab = visit(kit.parse(LOGGED), "--unordered Nothing*")
    assert tab.locator("path.held.tip").count() == 1
    tab = visit(kit.parse(STEP), "--grad y --deny Softsign")
    find(tab, "w_grad")
    assert tab.locator(".box.gradient").count() > 0
    tab.fill("#search", "")
    tab.get_by_role("button", name="Removed").click()
    tab.locator("#list li", has_text="Softsign").click()
    assert re.search("Removed by denylist.Breaks the policy.*denied", tab.text_content("#details"))
    tab.get_by_role("button", name="as loaded").click()
    assert tab.locator(".box.gradient").count() == 0
    assert tab.locator(".box.denied").count() == 1


def test_hostile_names_are_shown_and_do_nothing(visit):
    model = chain(list(HOSTILE))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = next(iter(HOSTILE))
    tab = visit(model, "--grad y --wrt x")
    tab.get_by_role("button", name="as loaded").click()
    find(tab, "input x")
    for name, shown in HOSTILE.items():
        tab.keyboard.press("ArrowDown")
        assert selected(tab) == (shown or name)
        assert tab.evaluate("document.documentElement.scrollWidth") == 1280
    assert tab.evaluate("[window.hacked, document.scripts.length, document.images.length]") == [
        None,
        2,
        0,
    ]


def test_five_thousand_nodes_are_reached_by_keyboard(visit):
    tab = visit(chain([f"n{index}" for index in range(5000)]))
    assert tab.evaluate("document.querySelectorAll('*').length") < 2000
    find(tab, "n432")  # n4320 matches too
    assert selected(tab) == "n432"
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        tab.keyboard.press(key)
    assert selected(tab) == "n434"
    assert tab.locator(".box .name").all_inner_texts() == [f"n{n}" for n in range(432, 437)]
    find(tab, "tanh")
    tab.focus("#list")
    for _ in range(25):
        tab.keyboard.press("PageDown")
    assert selected(tab) == "n250"


def test_it_follows_the_colour_scheme(visit):
    tab = visit(chain(["a"]))
    for scheme, is_dark in (("light", False), ("dark", True)):
        tab.emulate_media(color_scheme=scheme)
        colour = tab.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (max(map(int, re.findall(r"\d+", colour))) < 128) == is_dark
