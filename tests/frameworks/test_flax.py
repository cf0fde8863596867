import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import trajstore
from tests.support import arrays, processes
from trajstore.errors import TrajstoreWarning, UsageError

IS_OLD = not hasattr(nnx, "List")  # Flax 0.10, the last release for Python 3.10


class Net(nnx.Module):
    def __init__(self, rngs, kind=nnx.Variable):
        sequence = list if IS_OLD else nnx.List
        self.layers = sequence([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.dropout, self.table = (
            nnx.Dropout(0.5, rngs=rngs),
            kind(jax.random.normal(rngs(), (4,))),
        )

    def __call__(self, x):
        return self.dropout(self.layers[1](self.layers[0](x))) + self.table[...]


def training(seed):
    model = Net(nnx.Rngs(seed), jnp.asarray)
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}


@nnx.jit
def step(model, optimizer):
    x = jnp.arange(12.0).reshape(3, 4)
    gradients = nnx.grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(*[model] * (not IS_OLD), gradients)


def leaves(tree):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        assert isinstance(leaf, jax.Array)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    found = jax.tree.leaves(tree)  # in Flax 0.10 a module is a leaf
    found = [one if hasattr(one, "dtype") else nnx.state(one) for one in found]
    return [plain(one) for one in jax.tree.leaves(found)]


def test_a_recorder_resumes_modules_and_their_optimizer(tmp_path):
    def train(name, seed, epochs):
        with trajstore.Recorder(tmp_path / name, parts := training(seed), resume=True) as recorder:
            for _ in recorder.range(epochs):
                step(**parts)
                recorder.log()
        return leaves(parts)

    train("b.tar", 0, 2)
    arrays.assert_same_list(train("b.tar", 1, 4), train("a.tar", 0, 4))
    names = {"layers/0/kernel", "layers/0/bias", "layers/1/bias", "layers/1/scale", "table"}
    names |= {"layers/1/mean", "layers/1/var"}
    assert set(trajstore.Trajectory(tmp_path / "a.tar")[-1]) == {f"model/{one}" for one in names}


@pytest.mark.parametrize("abstract", [False, True])
def test_modules_and_states_with_keys(path, abstract):
    def fresh():
        return nnx.eval_shape(lambda: Net(nnx.Rngs(1))) if abstract else Net(nnx.Rngs(1))

    source = Net(nnx.Rngs(0))
    arrays.write(path, [source, nnx.state(source)])
    with trajstore.Trajectory(path) as run:
        for frame in run:
            arrays.assert_same_list(leaves(run.restore(fresh(), frame)), leaves(source))
            graph, state = nnx.split(fresh())
            merged = nnx.merge(graph, run.restore(state, frame))
            arrays.assert_same_list(leaves(merged), leaves(source))
            stored, stream = frame.tree("jax")["dropout"]["rngs"], source.dropout.rngs
            stored, stream = (stored["default"], stream.default) if IS_OLD else (stored, stream)
            assert stored["key"] == stream.key[...]


def test_a_recorder_takes_the_next_tree_and_leaves_the_first_alone(tmp_path):
    optimizer, first = optax.adam(0.1), {"w": jnp.ones(3)}

    def train(name, epochs):
        tree = {"params": first, "state": trajstore.State(optimizer.init(first))}
        tree["key"] = trajstore.State(jax.random.key(0, impl="rbg"))
        with trajstore.Recorder(tmp_path / name, tree, resume=True) as recorder:
            tree = recorder.source
            for _ in recorder.range(epochs):
                key, noise = jax.random.split(tree["key"])
                slope = {"w": tree["params"]["w"] - jax.random.normal(noise, (3,))}
                updates, state = optimizer.update(slope, tree["state"])
                params = optax.apply_updates(tree["params"], updates)
                recorder.log(source=(tree := {"params": params, "state": state, "key": key}))
        return leaves(recorder.source)

    train("b.tar", 2)
    arrays.assert_same_list(train("b.tar", 4), train("a.tar", 4))
    assert first["w"].tolist() == [1, 1, 1]
    assert list(trajstore.Trajectory(tmp_path / "b.tar")[-1]) == ["params/w"]


SHARDING = """
import sys, jax, jax.numpy as jnp, numpy as np, trajstore
from jax.sharding import NamedSharding, PartitionSpec as P
mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
rows = NamedSharding(mesh, P("x"))
tree = {"w": jnp.arange(4.0), "keys": jax.random.split(jax.random.key(3)), "weak": jnp.asarray(2.0)}
with trajstore.Trajectory(sys.argv[1], "w") as run:
    run.append(tree | {"wide": np.float64([0.1])})
    assert run[0].tree("jax")["wide"].dtype == np.float64
    run.append(tree)
    shapes = jax.eval_shape(lambda: tree)
    found = run.restore(shapes)
    assert (found["w"] == tree["w"]).all() and (found["keys"] == tree["keys"]).all()
    assert (found["weak"] * jnp.ones(1, "bfloat16")).dtype == "bfloat16"
    for name in ("w", "keys"):
        shapes[name] = jax.ShapeDtypeStruct(tree[name].shape, tree[name].dtype, sharding=rows)
    found = run.restore(shapes)
    assert found["w"].sharding == found["keys"].sharding == rows
    with jax.set_mesh(mesh):
        shapes["w"] = jax.eval_shape(lambda: jnp.zeros(4, out_sharding=P("x")))
        found = run.restore(shapes)["w"]
    assert found.sharding == rows and np.asarray(found).tolist() == [0, 1, 2, 3]
"""


def test_an_abstract_target_gets_arrays_with_its_sharding(path):
    processes.python("-c", SHARDING, path, XLA_FLAGS="--xla_force_host_platform_device_count=2")


def test_a_tree_that_is_not_passed_on_or_not_taken_back(path):
    tree = {"w": jnp.ones(3), "step": 0}
    advance = jax.jit(lambda tree: jax.tree.map(lambda one: one + 1, tree))
    with trajstore.Recorder(path, tree, resume=True) as recorder:
        with pytest.warns(trajstore.errors.TrajstoreWarning, match=r"source=tree"):
            recorder.log()
        recorder.log(source=advance(tree))
    with trajstore.Recorder(path, tree, resume=True) as recorder:
        with pytest.raises(trajstore.errors.UsageError, match=r"tree = recorder\.source"):
            recorder.log(source=advance(tree))
        assert recorder.source["step"].dtype == jnp.int32
    assert trajstore.Trajectory(path).frames == ["0", "1", "2"]


def test_a_module_is_found_in_the_dict_that_was_appended(path):
    parts, other = training(0), training(1)["model"]
    with trajstore.Trajectory(path, "w") as run:
        run.append(parts | {"teacher": other})
        run.append({"net": other, "rngs": nnx.Rngs(0)})
        run.append({"a": other, "b": parts["model"]})
        for frame, wanted in enumerate([parts["model"], other]):
            run.restore(target := training(2)["model"], frame)
            assert all(map(np.array_equal, leaves(target), leaves(wanted)))
        with pytest.raises(UsageError, match="Choose one of 'a', 'b' with `part=`"):
            run.restore(target, 2)


def test_a_recorder_resumes_a_layers_mode(tmp_path):
    def train(name, epochs):
        with trajstore.Recorder(tmp_path / name, parts := training(0), resume=True) as recorder:
            for epoch in recorder.range(epochs):
                if epoch == 1:
                    parts["model"].eval()
                step(**parts)
                recorder.log()
        return leaves(parts)

    train("b.tar", 2)
    assert all(map(np.array_equal, train("b.tar", 3), train("a.tar", 3)))


def test_a_recorder_misses_the_optimizer(path):
    model, optimizer = training(0).values()
    with (
        pytest.warns(TrajstoreWarning, match="the source has no optimizer"),
        trajstore.Recorder(path, {"model": model, "rngs": nnx.Rngs(0)}, resume=True) as recorder,
    ):
        step(model, optimizer)
        recorder.log()
    parts = {"model": model, "opt_state": optax.adam(0.1).init(nnx.state(model, nnx.Param))}
    with trajstore.Recorder(path, parts, group="optax", resume=True) as recorder:
        step(model, optimizer)
        recorder.log()
