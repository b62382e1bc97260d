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
    makers = {box["outputs"][0]["name"]: box for box in last if "terminal" not in box}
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


LOOP = """g (float[2] x, int64 n) => (float[2] y) <float[2] w = {3, 4}> {
    [repeat] y = Loop(n, , x) <body = b (int64 i, bool go, float[2] h) => (bool on, float[2] z) {
        [keep] on = Identity(go)  [scale] p = Mul(h, w)  [bend] z = Tanh(p) }> }"""


def section(tab, title):
    heading = tab.locator("h3").get_by_text(title, exact=True)
    return tab.locator("#details section", has=heading).locator("li")


def rows(tab, title):
    return [" ".join(text.split()) for text in section(tab, title).all_inner_texts()]


def choose(tab, name):
    tab.get_by_role("button", name=re.compile(f"^{name}")).first.click()


def listed(tab, chip):
    tab.fill("#search", "")
    tab.locator("#filters button", has_text=chip).click()
    return tab.locator("#list b").all_inner_texts()


def test_only_what_is_gone_is_tagged_removed(visit):
    tab = visit(kit.parse(LOOP), "--deny Tanh --grad y")
    tab.fill("#search", "Tanh")
    choose(tab, "Removed")
    assert "an earlier graph" in tab.inner_text("#caption")
    tags = {
        box.locator(".name").inner_text(): box.locator(".tag").all_inner_texts()
        for box in tab.locator(".box").all()
    }
    assert (tags["bend"], tags["scale"], tags["repeat"]) == (["removed"], [], [])


def test_what_is_left_out_keeps_its_place(visit):
    tab = visit(
        kit.parse(
            """g (float[1, 1, 1] x, float six, float[1, 4, 1] w) => (float[1, 1, 1] y) {
            [high] a = Clip(x, , six)  [low] b = Clip(a, six)
            [cell] "", y = LSTM<hidden_size = 1>(b, w, w, , , x)  [mine] c = my.Op(x, , x) }"""
        )
    )
    find(tab, "high")
    assert rows(tab, "Inputs")[1:] == ["min left out", "max six float input six"]
    find(tab, "low")
    assert rows(tab, "Inputs")[1:] == ["min six float input six"]
    find(tab, "cell")
    assert [row.split()[:2] for row in rows(tab, "Inputs")[4:]] == [
        ["sequence_lens", "left"],
        ["initial_h", "x"],
    ]
    assert [row.split()[:2] for row in rows(tab, "Outputs")] == [["Y", "left"], ["Y_h", "y"]]
    find(tab, "mine")
    assert rows(tab, "Inputs")[1] == "left out"


def test_a_long_attribute_ends_after_a_whole_number_and_says_so(visit):
    model = kit.parse("g (float[2] x) => (float[2] y) { [n] y = my.Op(x) }")
    for name, value in {"sizes": [1234567] * 1500, "text": "a" * 999}.items():
        model.graph.node[0].attribute.append(helper.make_attribute(name, value))
    helper.set_model_props(model, {"note": "b" * 888})
    tab, text = visit(model), show(model)
    find(tab, "n")
    for shown in (text, " ".join(rows(tab, "Attributes"))):
        assert re.search(r"sizes = \[(1234567, )+\.\.\. \(1,500 in all\)\]", shown)
        assert "aaa'... (999 in all)" in shown
    assert "bbb'... (888 in all)" in text


def test_a_backward_model_is_drawn_and_state_is_no_gradient(visit):
    tab = visit(kit.parse(STEP), "--grad y --wrt w --split")
    assert tab.locator("tr", has_text="split").locator(".removed").inner_text() == ""
    find(tab, "w_grad")
    assert rows(tab, "Inside") == ["backward model"]
    assert tab.locator(".box.gradient .place").first.inner_text() == "backward"
    choose(tab, "gradients")
    assert {"Read", "Assign", "Add"} <= set(listed(tab, "Added"))
    gradient = set(listed(tab, "Gradient"))
    assert "Mul" in gradient and not gradient & {"Read", "Assign", "Identity"}


def test_an_exact_name_comes_first_whatever_is_selected(visit):
    tab = visit(chain(["mix/grad/Mul", "MIX", "tanh", "mix.out/more", "mix", "last"]))
    for query, name in {"mix": "mix", "MIX": "MIX", "mix.out": "mix", "tanh": "tanh"}.items():
        find(tab, "mix/grad/Mul" if query != "mix.out" else "mix.out/more")
        find(tab, query)
        assert selected(tab) == name
    tab.keyboard.press("ArrowDown")  # to a node that the same search lists too
    tab.keyboard.press("/")
    tab.keyboard.press("Enter")
    assert selected(tab) == "tanh"


def test_an_op_leads_to_what_it_became_and_to_its_gradient_and_back(visit):
    tab = visit(kit.parse(LOOP), "--deny Tanh --deny Sub --grad y")
    find(tab, "Tanh")
    assert selected(tab) == "bend"
    became, gradient = rows(tab, "Became"), rows(tab, "Its gradient")
    assert "Exp bend/Exp" in became and not any("grad" in row for row in became)
    assert all("bend/grad" in row for row in gradient)
    section(tab, "Became").get_by_text("bend/Exp", exact=True).click()
    assert rows(tab, "Origin") == ["Replaces Tanh bend"]
    assert "Added by denylist" in tab.inner_text("#details")
    section(tab, "Origin").get_by_role("button").click()
    section(tab, "Its gradient").get_by_text("bend/grad/Neg", exact=True).click()
    assert rows(tab, "Origin") == ["Replaces Sub bend/grad/Sub", "Gradient of Tanh bend"]


def test_origins_lead_through_inlining_and_fusion(visit):
    model = kit.parse(
        "g (float[2] x) => (float[2] y) { [first] h = local.F(x)  [second] y = local.F(h) }"
        + kit.function("F (a) => (b) { [wave] s = Sin(a)  [bend] b = Tanh(s) }")
    )
    tab = visit(model, "--grad y --wrt x")
    find(tab, "second")
    assert [row.split()[0] for row in rows(tab, "Became")] == ["Sin", "Tanh"]
    section(tab, "Its gradient").get_by_text("Cos", exact=True).click()
    assert rows(tab, "Origin")[1:] == ["Replaces local::F second", "Inlined from local::F > wave"]
    gelu = """g (float[2] x) => (float[2] y)
        <float r = {1.4142135}, float one = {1}, float h = {0.5}> {
        a = Div(x, r)  [error] e = Erf(a)  b = Add(e, one)  c = Mul(x, b)  [end] y = Mul(c, h) }"""
    tab = visit(kit.parse(gelu), "--grad y --wrt x")
    find(tab, "error")
    assert rows(tab, "Became") == ["Gelu end"]


def test_the_selection_follows_from_pass_to_pass(visit):
    tab = visit(kit.parse(STEP), "--grad y --deny Softsign")
    find(tab, "bend/Abs")
    for stage, name in (("as loaded", "bend"), ("gradients", "bend"), ("denylist", "bend/Abs")):
        choose(tab, stage)
        assert selected(tab) == name
    choose(tab, "as loaded")
    find(tab, "bend")
    choose(tab, "denylist")
    assert tab.inner_text("#details h2") == "Div"  # which gives its result now
    find(tab, "scale/grad/Mul")
    choose(tab, "as loaded")
    assert selected(tab) == "scale"


def test_a_body_is_marked_shows_its_inputs_and_leads_to_its_holder(visit):
    tab = visit(kit.parse(LOOP))
    find(tab, "scale")
    tab.keyboard.press("ArrowUp")
    assert (tab.inner_text("#details h2"), selected(tab)) == ("body input", "h")
    assert tab.locator(".box.inner .place").all_inner_texts() == ["Loop body"] * 6
    section(tab, "Inside").get_by_role("button").click()
    assert selected(tab) == "repeat"
    assert [row.split()[0] for row in rows(tab, "Inputs of body")] == ["i", "go", "h"]
    branches = """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { a = Sin(x) },
        else_branch = e () => (float[2] b) { b = Cos(x) }> }"""
    tab = visit(kit.parse(branches))
    for op, place in {"Sin": "If then", "Cos": "If else"}.items():
        assert tab.locator(".box", has_text=op).locator(".place").inner_text() == place


def test_small_constants_show_their_values(visit):
    model = kit.parse(
        """g (float[6] x, float d) => (float[3, 2] y) <int64[2] to = {3, -1}, float d = {7}> {
        [fold] r = Reshape(x, to)  [shift] y = Add(r, d) }"""
    )
    tab = visit(model)
    find(tab, "fold")
    assert rows(tab, "Inputs")[1] == "shape to int64[2] = [3, -1]"
    find(tab, "shift")
    assert rows(tab, "Inputs")[1] == "B d float = 7.0 unless it is fed"
    tab = visit(kit.parse(STEP))
    find(tab, "read")
    assert "= [1.0, 2.0] at first" in rows(tab, "Inputs")[0]


def test_an_ops_name_is_whole_where_its_domain_is_not(visit):
    model = chain(["n"])
    node = model.graph.node[0]
    node.domain, node.op_type = "com.example.experimental", "SkipSimplifiedLayerNorm"
    model.opset_import.add(domain=node.domain, version=1)
    tab = visit(model)
    is_cut = "(all) => all.map((part) => part.scrollWidth > part.clientWidth)"
    for view in (".box", "#list li"):
        assert tab.locator(view, has_text="Skip").locator(".op > *").evaluate_all(is_cut) == [
            True,
            False,
        ]


def test_back_and_forward_retrace_the_steps(visit):
    tab = visit(kit.parse(STEP), "--grad y --deny Softsign")
    steps = [(tab.inner_text("#caption"), selected(tab))]
    for move in (
        lambda: find(tab, "bend/Abs"),
        lambda: choose(tab, "as loaded"),
        lambda: [tab.press("[aria-current=true]", "ArrowUp") for _ in range(2)],
        lambda: find(tab, "write"),
    ):
        move()
        steps.append((tab.inner_text("#caption"), selected(tab)))
    assert len(set(steps)) == 5
    for step in reversed(steps[:-1]):
        tab.go_back()
        assert (tab.inner_text("#caption"), selected(tab)) == step
    tab.go_forward()
    assert (tab.inner_text("#caption"), selected(tab)) == steps[1]


def test_passes_that_did_nothing_take_one_line(visit):
    tab = visit(chain(["a"]), "--deny Tanh")
    assert tab.locator("#passes td:first-child").all_inner_texts()[:2] == ["as loaded", "denylist"]
    assert tab.locator("#passes").bounding_box()["height"] < 800 / 6
    assert "hidden_state" not in tab.inner_text("#passes")
    tab.click("#idle summary")
    assert "hidden_state" in tab.inner_text("#passes")
