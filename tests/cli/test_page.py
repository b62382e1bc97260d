"""`acdc show --html`, in a real browser."""

import json
import re
import time
from itertools import pairwise
from pathlib import Path

import firefox
import hosts
import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper

from acdc.cli.main import main

STEP = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] w = {3, 4}> {
    [read] old = acdc.Read(v)  [write] = acdc.AssignAdd(v, x)
    [scale] p = Mul(old, w)  [bend] y = Softsign(p) }"""
LOGGED = """g (float[2] x) => (float[2] y) {
    [first] a = my.Log(x)  [second] b = my.Log(x)  [sum] y = Add(a, b) }"""
GELU = """g (float[2] x) => (float[2] y)
    <float r = {1.4142135}, float one = {1}, float h = {0.5}> {
    a = Div(x, r)  [error] e = Erf(a)  b = Add(e, one)  c = Mul(x, b)  [end] y = Mul(c, h) }"""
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

    def opened(model, flags="", exit_code=0):
        show(model, f"--html page.html {flags}", exit_code)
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
    last = [facts["boxes"][index] for index in facts["snapshots"][-1]]
    makers = {box["outputs"][0]["name"]: box for box in last if "rounded" not in box}
    assert makers["x_grad"].get("gradient") and not makers["y"].get("gradient")


def test_raising_the_opset_does_not_count_as_replacing_every_node():
    model = kit.parse("g (float[2] x) => (float[2] y) { h = Abs(x)  y = Exp(h) }", opset=9)
    assert not any(
        "Abs" in dict(s["removed"]) for s in facts_of(model, "--grad y --wrt x")["passes"]
    )


def test_the_trial_runs_of_a_rewrite_are_not_drawn():
    model = kit.parse(
        """g (float[4, 64] x) => (float loss) <float[1] s = {2}> {
        a = Mul(x, s)  b = MatMul(a, w)  loss = ReduceSumSquare<keepdims = 0>(b) }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(np.eye(64, dtype="float32"), "w"))
    np.save("x.npy", np.ones((4, 64), "float32"))
    flags = "--grad loss --wrt s --optimizer sgd --precision int8 --input x=x.npy"
    assert [step["name"] for step in facts_of(model, flags)["passes"]].count("lower") == 1
    assert "--input needs" in show(model, "--html page.html --input x=x.npy", 2)


def test_a_wrong_command_leaves_the_page_and_the_model_as_they_were():
    Path("page.html").write_text("earlier")
    assert "nothing" in show(chain(["a"]), "--html page.html --grad nothing", 2)
    assert "the model itself" in show(chain(["a"]), "--html model.onnx", 2)
    assert "--grad needs --html" in show(chain(["a"]), "--grad y", 2)
    assert Path("page.html").read_text() == "earlier"


def test_without_flags_it_marks_effects_open_orders_and_denied_ops(visit):
    Path("acdc.toml").write_text('[policy]\ndeny = ["Add"]\n[effects."my::Log"]\nwrites = ["log"]')
    tab = visit(kit.parse(LOGGED))
    assert tab.locator(".box.denied").all_inner_texts() == ["Add\ndenied\nsum"]
    assert tab.locator("path.unenforced.tip").count() == 1
    tab.locator(".box.effect", has_text="second").click()
    assert "write after write of 'log' (not enforced yet)" in tab.inner_text("#details")
    assert tab.locator("#passes").is_hidden()


def test_with_flags_it_shows_edges_gradients_and_each_pass(visit):
    tab = visit(kit.parse(LOGGED), "--unordered Nothing*")
    assert tab.locator("path.control.tip").count() == 1
    tab = visit(kit.parse(STEP), "--grad y --deny Softsign")
    find(tab, "w_grad")
    assert tab.locator(".box.gradient").count() > 0
    tab.fill("#search", "")
    tab.get_by_role("button", name="Removed").click()
    tab.locator("#list li", has_text="Softsign").click()
    assert re.search("Replaced by denylist.Breaks the policy.*denied", tab.text_content("#details"))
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
    assert (tags["bend"], tags["scale"], tags["repeat"]) == (["removed"], [], ["altered"])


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
    assert tab.locator(".box.gradient .scope").first.inner_text() == "backward"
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
    assert rows(tab, "Origin")[1:] == ["Replaces local::F second", "Inlined from Sin wave"]
    tab = visit(kit.parse(GELU), "--grad y --wrt x")
    find(tab, "error")
    assert rows(tab, "Became") == ["Gelu end"]


def test_the_selection_follows_from_pass_to_pass(visit):
    tab = visit(kit.parse(STEP), "--grad y --deny Softsign")
    find(tab, "bend/Abs")
    for step, name in (("as loaded", "bend"), ("gradients", "bend"), ("denylist", "bend/Abs")):
        choose(tab, step)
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
    assert tab.locator(".box.inner .scope").all_inner_texts() == ["Loop body"] * 6
    section(tab, "Inside").get_by_role("button").click()
    assert selected(tab) == "repeat"
    assert [row.split()[0] for row in rows(tab, "Inputs of body")] == ["i", "go", "h"]
    branches = """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { a = Sin(x) },
        else_branch = e () => (float[2] b) { b = Cos(x) }> }"""
    tab = visit(kit.parse(branches))
    for op, place in {"Sin": "If then", "Cos": "If else"}.items():
        assert tab.locator(".box", has_text=op).locator(".scope").inner_text() == place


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


class ChromiumWindow:
    """A Playwright tab with the methods of `firefox.Window`."""

    def __init__(self, tab):
        self.open, self.evaluate, self.reload = tab.goto, tab.evaluate, tab.reload
        self.back, self.forward, self._keyboard = tab.go_back, tab.go_forward, tab.keyboard

    def press(self, *keys):
        for key in keys:
            self._keyboard.press(key)


@pytest.fixture(params=["chromium", "firefox"])
def window(request, tmp_path):
    if request.param == "firefox":
        with firefox.window(tmp_path / "profile") as opened:
            yield opened
    else:
        with request.getfixturevalue("browser").new_page() as tab:
            yield ChromiumWindow(tab)


def test_back_forward_and_a_reload_keep_the_node_the_pass_and_the_search(window):
    def place():
        return window.evaluate(
            """[...["#details .name", "#passes [aria-pressed=true]", "#filters [aria-pressed=true]"]
            .map((part) => document.querySelector(part).textContent.replace(/ [0-9]+$/, "")),
            document.querySelector("#search").value]"""
        )

    def click(label):
        buttons = "[...document.querySelectorAll('button')]"
        window.evaluate(f"{buttons}.find((one) => one.textContent.startsWith('{label}')).click()")

    def hold_down():
        """Chromium ignores a page that writes its history more than 200 times in 10 seconds."""
        window.evaluate(
            """(() => { for (let n = 0; n < 220; n++) document.querySelector("#view").onkeydown(
            { key: n % 2 || n > 210 ? "ArrowDown" : "ArrowUp", preventDefault() {} }) })()"""
        )
        deadline = time.monotonic() + 10
        while "node=y" not in window.evaluate("location.hash"):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    model = chain(["a", "b", "c", "d", "d~1"])
    model.graph.node[0].op_type = "Softsign"
    show(model, "--html page.html --deny Softsign")
    window.open(Path("page.html").absolute().as_uri())
    steps = [place()]
    for move, expected in (
        (lambda: click("Removed"), ["a", "simplify", "Removed", ""]),
        (lambda: window.press("/", "b", "Enter"), ["b", "simplify", "All", "b"]),
        (lambda: window.press(*["ArrowDown"] * 3), ["d~1", "simplify", "All", "b"]),
        (lambda: click("as loaded"), ["d~1", "as loaded", "All", "b"]),
        (hold_down, ["y", "as loaded", "All", "b"]),
    ):
        move()
        steps.append(place())
        assert steps[-1] == expected
    steps[1][2:] = "All", "b"  # the search was typed there
    for step in reversed(steps[:-1]):
        window.back()
        assert place() == step
    for step in steps[1:4]:
        window.forward()
        assert place() == step
    model.graph.node[1].op_type = "Softsign"  # which gives the later boxes other ids
    show(model, "--html page.html --deny Softsign")
    window.reload()
    assert place() == steps[3]


def test_passes_that_did_nothing_take_one_line(visit):
    tab = visit(chain(["a"]), "--deny Tanh")
    assert tab.locator("#passes td:first-child").all_inner_texts()[:2] == ["as loaded", "denylist"]
    assert tab.locator("#passes").bounding_box()["height"] < 800 / 6
    assert "hidden_state" not in tab.inner_text("#passes")
    tab.click("#idle summary")
    assert "hidden_state" in tab.inner_text("#passes")


def test_an_address_that_fits_nothing_opens_the_page_as_usual(visit):
    tab = visit(chain(["a"]), "--deny Tanh")
    opening = selected(tab)
    tab.goto(f"{tab.url}#pass=gone~7&list=constructor&op=Tanh&node=%E0~9&from=&depth=0")
    assert selected(tab) == opening


def test_declared_shapes_fill_what_is_not_proven_and_are_marked(visit):
    tab = visit(
        kit.parse(
            """g (float[N, 3] x) => (float[?, ?] y) <float[M, 5] a, float[7, 3] p, float[N, 3] c> {
            [mine] a = my.Op(x)  [behind] y = Transpose(a)  [stale] p = Relu(x)
            [call] c = local.F(x) }"""
            + kit.function("F (a) => (b) { b = Sin(a) }")
        )
    )
    for name, shown in {
        "mine": "float[M,5] (declared)",
        "behind": "float[5,M] (declared)",
        "call": "float[N,3] (declared)",
        "stale": "float[N,3]",
    }.items():
        find(tab, name)
        assert rows(tab, "Outputs")[0].endswith(shown)


def test_a_variable_its_writers_and_its_next_value_lead_to_each_other(visit):
    text = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}> {
        [add] = acdc.AssignAdd(v, x)  alias = Identity(v)  [set] = acdc.Assign(alias, x)
        y = acdc.Read(v) }"""
    for flags in ("", "--simplify"):
        tab = visit(kit.parse(text), flags)
        find(tab, "v")
        assert [row.split()[1] for row in rows(tab, "Written by")] == ["add", "set"]
    section(tab, "Written by").get_by_text("set", exact=True).click()
    assert rows(tab, "Variable") == ["variable v"]
    section(tab, "Next value").get_by_text("v.next", exact=True).first.click()
    assert (tab.inner_text("#details h2"), len(rows(tab, "Written by"))) == ("output", 2)


def test_a_bodys_input_leads_to_what_starts_it_and_what_feeds_it_again(visit):
    tab = visit(kit.parse(LOOP))
    find(tab, "i")
    assert rows(tab, "Inputs") == ["counts up to n int64 input n"]
    find(tab, "h")
    assert rows(tab, "Inputs") == [
        "in the first iteration x float[2] input x",
        "in later iterations z float[2] Tanh bend",
    ]
    section(tab, "Inputs").get_by_text("bend").click()
    assert rows(tab, "Feeds the next iteration") == ["body input h"]
    scan = """g (float[2] s, float[3, 2] x) => (float[2] y) { y = Scan(s, x) <num_scan_inputs = 1,
        body = b (float[2] h, float[2] row) => (float[2] z) { z = Add(h, row) }> }"""
    tab = visit(kit.parse(scan))
    find(tab, "row")
    assert rows(tab, "Inputs") == ["one item of x float[3,2] input x"]


def test_a_denied_op_in_a_function_is_found_and_leads_to_the_calls(visit):
    model = kit.parse(
        "g (float[2] x) => (float[2] y) { [call] y = local.Outer<k = 2.0>(x) }"
        + kit.function(
            "Outer <k> (a) => (b) { c = Constant<value_float: float = @k>()"
            "  m = Mul(a, c)  [inner] b = local.F(m) }"
        )
        + kit.function("F (a) => (b) { [bend] b = Softsign(a) }")
    )
    Path("acdc.toml").write_text('[policy]\ndeny = ["Softsign"]')
    tab = visit(model)
    assert (selected(tab), rows(tab, "Inside")) == ("bend", ["body of function local::F"])
    section(tab, "Inside").get_by_role("button").click()
    assert rows(tab, "Called by") == ["local::F inner"]
    find(tab, "call")
    assert rows(tab, "Breaks the policy inside") == ["Softsign bend"]
    tab = visit(model, "--simplify")
    find(tab, "Softsign")
    assert "Abs" in [row.split()[0] for row in rows(tab, "Became")]


@pytest.mark.parametrize(
    ("flags", "failed"), [("--deny Sin", "denylist"), ("--static-shapes", "check_policy")]
)
def test_a_failed_repair_writes_the_page_and_opens_on_the_culprit(visit, flags, failed):
    text = """g (float[2] x) => (int64[1, ?] y) {
        [bend] h = Softsign(x)  [wave] s = Sin(h)  [pick] y = NonZero(s) }"""
    tab = visit(kit.parse(text), f"--deny Softsign --deny Cos {flags}", exit_code=1)
    assert tab.inner_text("#caption") == f"Where {failed} failed"
    assert selected(tab) == ("wave" if failed == "denylist" else "pick")
    assert selected(tab) in tab.inner_text("#failure")
    assert len(rows(tab, "Why it was not replaced")) == (failed == "denylist")
    find(tab, "bend")
    assert rows(tab, "Became")


def test_a_node_is_replaced_by_the_pass_that_left_it_unused(visit):
    tab = visit(kit.parse(GELU), "--grad y --wrt x --deny Erf --approximate")
    find(tab, "error")
    assert re.search("Replaced by gradients. It lay unused until", tab.inner_text("#details"))
    assert rows(tab, "Became") == ["Gelu end"]
    choose(tab, "gradients")
    section(tab, "Became").get_by_role("button").click()
    assert "Replaces Erf error" in rows(tab, "Origin")


def test_long_names_keep_the_parts_that_tell_them_apart(visit):
    names = [
        f"/encoder/layer.{layer}/attention/{part}/intermediate_act_fn/Tanh"
        for layer in (1, 10, 11)
        for part in ("self", "cross")
    ]
    names += [f"{'x' * 40}{end}{'y' * 40}" for end in "ab"]
    tab = visit(chain(names))
    for view in ("#list .name", ".box .name"):
        shown = tab.locator(view).all_inner_texts()[1:-1]
        assert len(set(shown)) == len(names) and max(map(len, shown)) < 36
        assert "layer.10" in shown[2] and shown[2].endswith("Tanh")


def test_on_a_phone_no_op_is_broken_and_the_search_stays_in_view(visit):
    tab = visit(kit.parse(STEP), "--grad y --deny Softsign")
    tab.set_viewport_size({"width": 390, "height": 700})
    lines = "(all) => all.map((op) => op.getClientRects().length)"
    assert set(tab.locator("#passes bdi:visible").evaluate_all(lines)) == {1}
    assert tab.evaluate("document.querySelector('#passes').scrollWidth") == 390
    choose(tab, "as loaded")
    assert tab.evaluate("scrollY") > 300 and tab.locator("#search").bounding_box()["y"] == 0
    tab.fill("#search", "bend")
    assert 0 < tab.locator("#list li").first.bounding_box()["y"] < 350


def test_it_opens_on_what_the_flags_changed(visit):
    text = """g (float[N] x) => (float[N] y) {
        a = Sin(x)  [idle] b = Identity(a)  c = Cos(b)  [bend] y = Softsign(c) }"""
    for flags, name in {
        "--grad y --wrt x --deny Softsign": "bend/Abs",
        "--grad y --wrt x": "y_grad",
        "--simplify": "idle",
        "--shape x=3": "x",
    }.items():
        tab = visit(kit.parse(text), flags)
        assert selected(tab) == name
        assert tab.inner_text("#filters [aria-pressed=true]").startswith("Changes")
    assert rows(tab, "As loaded") == ["float[N]"]


@pytest.mark.parametrize("name", ["huge", ""])
def test_it_opens_on_the_layers_that_quantizing_left_in_float32(visit, name):
    model = kit.parse(
        """g (float[4, 64] x) => (float[4, 64] y) <float loud = {3e4}> {
        t = Tanh(x)  a = MatMul(t, w)  b = Mul(a, loud)  z = MatMul(b, v)
        c = LpNormalization(z)  y = MatMul(c, u) }"""
    )
    model.graph.node[3].name = name
    for key, weight in zip("wvu", np.random.default_rng(0).normal(size=(3, 64, 64)), strict=True):
        model.graph.initializer.append(numpy_helper.from_array(weight.astype("float32") / 8, key))
    tab = visit(model, "--quantize float16")
    assert "Quantized to float16" in tab.inner_text("#summary")
    assert tab.inner_text("#filters [aria-pressed=true]").startswith("Float32 layers")
    find(tab, name or "z")
    assert "limit" in rows(tab, "Left in float32")[0]
    choose(tab, "as loaded")
    assert selected(tab) == (name or "z") and not tab.locator(".box.float32").count()
