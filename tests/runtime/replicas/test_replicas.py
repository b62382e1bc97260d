"""A step in stages against the same step on the whole batch. Threads stand in for the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import kit
import numpy as np
import pytest

import acdc
from acdc.ir import walk
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.result import compile_model, stages_of
from acdc.passes.training import collectives
from acdc.runtime.replicas.session import ReplicaSession
from acdc.runtime.replicas.world import World

LAYERS = """
    <{t}[2, 3] w1 = {{1, -2, 1, 2, 1, -1}}, {t}[3] b = {{0, 1, 0}},
     {t}[3, 3] w2 = {{1, 0, -1, 2, 1, 0, -1, 1, 1}}>
    {{ p = MatMul(x, w1)  q = Add(p, b)  h = Tanh(q)  y = MatMul(h, w2) {more} }}"""


def network(outputs="float[n, 4, 3] y", more="", t="float"):
    return kit.parse(f"m ({t}[n, 4, 2] x) => ({outputs})" + LAYERS.format(t=t, more=more))


def compiled(model, replicated=True, grad="y", **options):
    options = {"optimizer": "momentum", "lr": 0.1} | options
    settings = kit.options(grad=grad, replicated=replicated, **options)
    return compile_model(model, settings, default_pipeline())


class Thread(World):
    def __init__(self, rank, terms, barrier):
        self.rank, self.size, self.terms, self.barrier = rank, len(terms), terms, barrier
        self.sizes = []

    def add_up(self, array):
        self.sizes.append(array.size)
        self.terms[self.rank] = array.copy()
        self.barrier.wait()
        array[...] = sum(self.terms)
        self.barrier.wait()


def run_replicas(step, batches, cuts, loss="loss"):
    """Each replica's losses, final state and world. Replica r has the rows cuts[r]:cuts[r + 1]."""
    terms, barrier = [None] * (len(cuts) - 1), threading.Barrier(len(cuts) - 1, timeout=60)

    def replica(rank):
        session = ReplicaSession(step, world := Thread(rank, terms, barrier), threads=1)
        session.is_idle = cuts[rank] == cuts[rank + 1]
        rows = slice(1) if session.is_idle else slice(cuts[rank], cuts[rank + 1])
        slices = ({name: x[rows] for name, x in batch.items()} for batch in batches)
        return [session.run(s)[loss] for s in slices], session.get_state(), world

    with ThreadPoolExecutor(len(terms)) as pool:
        return list(pool.map(replica, range(len(terms))))


def assert_as_one(model, batches, cuts, loss_name="loss", tolerance=1e-5, **options):
    alone = acdc.Session(compiled(model, False, **options), threads=1)
    losses = [alone.run(batch)[loss_name] for batch in batches]
    replicas = run_replicas(compiled(model, **options), batches, cuts, loss_name)
    for theirs, state, _ in replicas:
        np.testing.assert_allclose(theirs, losses, rtol=tolerance)
        for name, value in alone.get_state().items():
            np.testing.assert_allclose(state[name], value, rtol=tolerance, atol=tolerance)
            np.testing.assert_array_equal(state[name], replicas[0][1][name])
    return replicas[0][2]


def batches(kind, dtype=np.float32):
    rng = np.random.default_rng(0)
    made = [{"x": rng.standard_normal((5, 4, 2)).astype(dtype)} for _ in range(4)]
    for batch in made if kind else ():
        if kind == "cross-entropy":
            batch["target"] = np.where(rng.random((5, 4)) < 0.4, -100, rng.integers(3, size=(5, 4)))
        else:
            batch["target"] = rng.random((5, 4, 3)).astype(dtype)
    if kind == "cross-entropy":
        made[1]["target"][:2] = -100  # all of one replica's labels
        made[2]["target"][:] = -100  # and all of everyone's
    return made


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "cross-entropy"},
        {"loss": "cross-entropy", "shift": True, "optimizer": "adam", "lr": 0.01},
        {"loss": "mse", "clip_norm": 0.05},
        {"loss": "bce", "accumulate": 2},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_uneven_and_empty_slices_give_the_step_of_the_whole_batch(options):
    assert_as_one(network(), batches(options["loss"]), [0, 2, 2, 5], **options)


def test_a_models_own_loss_is_weighted_by_rows():
    model = network("float own", "s = Mul(y, y)  own = ReduceMean<keepdims = 0>(s)")
    assert_as_one(model, batches(None), [0, 1, 5], "own", grad="own")


def test_half_floats_are_summed_as_float32():
    model = kit.parse("""m (float16[n, 4, 2] x) => (float16[n, 4, 3] y)
        <float16[2, 3] w = {15360, 0, 14336, 0, 15360, 0}> { y = MatMul(x, w) }""")
    assert_as_one(model, batches("mse", np.float16), [0, 2, 5], tolerance=5e-3, loss="mse")


def test_a_fixed_batch_size_leaves_its_constant_count_intact():
    model = kit.parse("""m (float[2, 2] x) => (float[2, 2] y) <float[2] w = {1, 2}>
        { y = Mul(x, w) }""")
    batch = {"x": np.ones((4, 2), np.float32), "target": np.zeros((4, 2), np.float32)}
    step = compiled(model, loss="mse", optimizer="sgd")
    (losses, _, _), _ = run_replicas(step, [batch] * 3, [0, 2, 4])
    np.testing.assert_allclose(losses, [2.5, 2.5 * 0.81, 2.5 * 0.81**2], rtol=1e-6)


def test_buckets_are_bounded_and_the_step_has_two_stages(monkeypatch):
    monkeypatch.setattr(collectives, "BUCKET_ELEMENTS", 7)
    world = assert_as_one(network(), batches("mse")[:1], [0, 2, 5], loss="mse")
    count, *buckets, w2 = sorted(world.sizes)
    assert (count, len(buckets), sum(buckets), w2) == (1, 2, 1 + 6 + 3, 9)  # the loss, w1 and b
    assert max(buckets) <= 7
    assert len(stages_of(compiled(network(), loss="mse"))) == 2


def test_batch_norm_statistics_are_averaged_by_rows():
    model = kit.parse("""m (float[n, 4, 2] x) => (float[n, 4, 2] y)
        <float[4] scale = {1, 1, 1, 1}, float[4] shift = {0, 0, 0, 0},
         float[4] mean = {0, 0, 0, 0}, float[4] var = {1, 1, 1, 1}>
        { y, m, v = BatchNormalization<training_mode = 1>(x, scale, shift, mean, var) }""")
    (x,) = (batch["x"] for batch in batches(None)[:1])
    step = compiled(model, loss="mse")
    (_, first, _), (_, second, _) = run_replicas(step, [{"x": x, "target": x}], [0, 1, 5])
    np.testing.assert_allclose(first["mean"], 0.1 * x.mean((0, 2)), atol=1e-6)
    np.testing.assert_array_equal(first["var"], second["var"])
    assert "each replica's slice" in " ".join(step.report.warnings)


def test_a_variable_that_would_drift_apart_is_refused():
    with pytest.raises(acdc.Error, match="'seen' depends on the rows that a replica sees"):
        compiled("samples/regression.onnxtxt", grad="loss")


def test_an_assert_still_fails_the_step():
    check = 'm = ReduceMax<keepdims = 0>(x)  c = Greater(m, m)  = acdc.Assert<message = "no">(c)'
    session = ReplicaSession(compiled(network(more=check), loss="mse"), World())
    with pytest.raises(acdc.RunError, match="Assert failed: no"):
        session.run(batches("mse")[0])


def test_the_model_itself_stays_plain_onnx():
    step = compiled(network(), loss="mse")
    assert not any(node.domain for node in walk.nodes(step.model.graph))
    batch = batches("mse")[0]
    plain = acdc.Session(compiled(network(), False, loss="mse")).run(batch)["loss"]
    assert acdc.Session(step).run(batch)["loss"] == pytest.approx(plain)


def test_a_users_own_all_reduce_is_refused_rather_than_dropped():
    with pytest.raises(acdc.Error, match="no plain ONNX form"):
        acdc.rewrite(kit.parse("m (float[2] x) => (float[2] y) { y = acdc.AllReduce(x) }"))
