import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import small_model
from trajstore.errors import ModelError, UsageError

TENSORFLOW = """
import sys, numpy as np, tensorflow as tf, trajstore
from tensorflow.python.distribute.sharded_variable import ShardedVariable
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

class Counter(tf.__internal__.tracking.Trackable):
    count = 0
    def _serialize_to_tensors(self):
        return {"a/count": tf.constant(self.count)}
    def _restore_from_tensors(self, tensors):
        self.count = int(tensors["a/count"])

class Notes(tf.train.experimental.PythonState):
    text = ""
    def serialize(self):
        return self.text
    def deserialize(self, text):
        self.text = text

net = tf.Module()
net.layers = [{"w": tf.Variable(tf.ones(6))}, "no variable"]
net.tied, net.itself = net.layers[0]["w"], net
shards = np.split(np.zeros((6, 2), "f4"), int(sys.argv[2]))
net.table = ShardedVariable([tf.Variable(shard) for shard in shards])
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    net.mirrored = tf.Variable(0.0)
everything = tf.train.Checkpoint(
    net=net, counter=Counter(), notes=Notes(), word=tf.Variable(""),
    rng=tf.random.Generator.from_seed(1),
    seen=tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
    fixed=tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0),
    data=iter(tf.data.Dataset.range(100).shuffle(9, seed=1)),
)

def step(c):
    item = next(c.data)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((net.tied * c.rng.normal([6]) - float(item)) ** 2)
    net.tied.assign_sub(1e-3 * tape.gradient(loss, net.tied))
    net.table.assign(tf.convert_to_tensor(net.table) + net.tied[:, None])
    net.mirrored.assign_add(1.0)
    c.counter.count += 1
    c.notes.text += "é"
    c.word.assign(c.word + "x")
    c.seen.insert(str(int(item)), item)
    return [one.tolist() if hasattr(one, "tolist") else one for one in (
        tf.convert_to_tensor(net.table).numpy(), [v.numpy().item() for v in net.mirrored.values],
        c.counter.count, c.notes.text, c.word.numpy(), int(c.seen.size()),
    )]

with trajstore.Trajectory(sys.argv[1], "a") as run:
    if len(run):
        run.restore(everything)
    else:
        for _ in range(3):
            step(everything)
        run.append(everything)
print(step(everything))
"""


@pytest.mark.full
def test_tensorflow_objects_resume_in_a_fresh_process_with_other_shards(path):
    first, second = (
        processes.python("-c", TENSORFLOW, path, shards, keras="tensorflow").stdout
        for shards in (2, 3)
    )
    assert first == second and "[4.0, 4.0], 4, 'éééé', b'xxxx', 4" in first
    (frame,) = trajstore.Trajectory(path)
    assert {"net/layers/0/w", "net/tied", "net/mirrored", "word"} <= set(frame)
    assert frame["net/table"].shape == (6, 2) and frame["net/mirrored"] == 3


TORCH = """
import sys, torch, trajstore
torch.manual_seed(int(sys.argv[2]))
nn = torch.nn
net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).bfloat16()
net[2].weight = net[0].weight
training = {"net": net, "optimizer": torch.optim.Adam(net.parameters(), 0.1 / int(sys.argv[2]))}

def step():
    net(torch.arange(32.0).reshape(8, 4).sin().bfloat16()).square().sum().backward()
    training["optimizer"].step()
    training["optimizer"].zero_grad()

with trajstore.Trajectory(sys.argv[1], "a") as run:
    if len(run):
        run.restore(training)
    else:
        step(), step()
        run.append(training)
        run.append(net.state_dict(), "dict")
        run.append(training)
step()
print({name: tensor.tolist() for name, tensor in net.state_dict().items()})
"""


@pytest.mark.full
def test_pytorch_resumes_in_a_fresh_process(path):
    first, second = (processes.python("-c", TORCH, path, seed).stdout for seed in (1, 2))
    assert first == second
    with trajstore.Trajectory(path) as run:
        assert (
            run[0]["net/0.weight"].dtype.name == "bfloat16"
            and "optimizer/0/exp_avg" in run[0].state
        )
        assert [spec.name for spec in run["dict"]._stored.specs() if spec.alias_of is not None] == [
            "2.weight"
        ]


JAX = """
import collections, dataclasses, sys, jax, jax.numpy as jnp, trajstore
Momentum = collections.namedtuple("Momentum", "count speed")

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: jax.Array

def step(tree):
    key, noise = jax.random.split(tree["key"])
    w = tree["layers"][0].w
    slope = jax.grad(lambda w: ((w - jax.random.normal(noise, (3,))) ** 2).sum())(w)
    momentum = Momentum(tree["momentum"].count + 1, 0.9 * tree["momentum"].speed + slope)
    return {"layers": [Layer(w - 0.1 * momentum.speed), None], "momentum": momentum, "key": key}

tree = {"layers": [Layer(jnp.ones(3)), None], "momentum": Momentum(0, jnp.zeros(3))}
tree["key"] = jax.random.key(0)
with trajstore.Trajectory(sys.argv[1], "a") as run:
    if len(run):
        tree = run.restore(tree)
    else:
        run.append(tree := step(step(tree)))
print(tree, step(tree))
"""


@pytest.mark.full
def test_jax_tree_comes_back_with_its_structure(path):
    first, second = (processes.python("-c", JAX, path).stdout for _ in range(2))
    assert first == second and "Momentum(count=3" in first
    assert "layers/0/w" in trajstore.Trajectory(path)[0]


@pytest.mark.full
def test_restore_lists_every_problem_and_changes_nothing(path):
    import torch

    arrays.write(
        path, [{name: np.ones(2, "f4") for name in ("ok", "shape", "type", "lazy", "gone")}]
    )
    target = {
        "ok": np.zeros(2, "f4"),
        "shape": np.zeros(3, "f4"),
        "type": np.zeros(2, "f8"),
        "lazy": torch.nn.UninitializedParameter(),
        "new": np.zeros(2, "f4"),
    }
    with trajstore.Trajectory(path, "a") as run:
        with pytest.raises(ModelError, match=r"\(3,\).*float64.*no value yet.*'new'.*'gone'"):
            run.restore(target)
        assert not target["ok"].any()
        left = run.restore(target, strict=False)
        assert (left.missing, left.unexpected) == (["new"], ["gone"])
        assert list(left.mismatched) == ["shape", "type", "lazy"]
        assert target["ok"].all() and not target["new"].any()
        for call in (run.restore, run.append):
            with pytest.raises(UsageError, match="two variables have one name: 'a/b'"):
                call({"a/b": np.zeros(1), "a": {"b": np.zeros(1)}})
        with pytest.raises(TypeError, match="'lazy': the variable has no value yet"):
            run.append(target)


def test_loose_restore_goes_by_name_never_by_shape(path, keras):
    def stack(*names):
        return keras.Sequential(
            [keras.Input((4,)), *(keras.layers.Dense(4, name=n) for n in names)]
        )

    old, new = stack("trunk", "head"), stack("extra", "trunk", "new_head")
    arrays.write(path, [old])
    before, left = new.get_weights(), trajstore.Trajectory(path).restore(new, strict=False)
    arrays.assert_same_list(new.get_weights(), before[:2] + old.get_weights()[:2] + before[4:])
    assert (len(left.missing), left.unexpected) == (4, ["head/kernel", "head/bias"])


def test_one_submodel_is_restored_by_itself(path, keras):
    trunk, other = small_model(keras), small_model(keras)
    arrays.write(path, [keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), trunk])])
    with trajstore.Trajectory(path) as run:
        run.restore(other, part=trunk.name)
        with pytest.raises(KeyError, match=f"no part 'typo'.*'{trunk.name}'"):
            run.restore(other, part="typo")
    arrays.assert_same_list(other.get_weights(), trunk.get_weights())


@pytest.mark.parametrize("name", ["run.tar", pytest.param("run.zip", marks=pytest.mark.full)])
def test_metadata_and_attachments_survive_converting(tmp_path, name):
    with trajstore.Trajectory(tmp_path / name, "w") as run:
        run.append({"w": np.ones(2)})
        run.update_metadata({"rate": np.float32(0.5), "note": "a"})
        run.update_metadata({"note": "b"})
        for key in ("../scaler é", "", ".."):
            run.attach(key, key.encode())
    trajstore.convert(tmp_path / name, tmp_path / "out.tar")
    with trajstore.Trajectory(tmp_path / "out.tar") as run:
        assert run.metadata == {"rate": 0.5, "note": "b"}
        assert dict(run.attachments) == {key: key.encode() for key in ("../scaler é", "", "..")}
