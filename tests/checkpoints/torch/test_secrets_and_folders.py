"""Secrets stay out of archives and exports, and an export leaves a folder's other files."""

import lightning
import pytest
import torch

import trajstore
from tests.support import hugging_face
from tests.support.plain_runs import contents, put_files
from trajstore import _secrets
from trajstore._base import secret_files
from trajstore.errors import ExistingFileError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
SECRET = "made-up-t0ken"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def has_secret(path):
    """Its tensors and its tree are compressed in the file."""
    with trajstore.Trajectory(path) as run:
        snapshots = [frame._stored.snapshot() for frame in run]
        values = [one.tolist() for own in snapshots for one in own.arrays if one.dtype == object]
        return SECRET in f"{values} {[own.schema.tree for own in snapshots]} {path.read_bytes()}"


@pytest.mark.parametrize("by_an_earlier_release", [False, True])
def test_hub_token_is_neither_imported_nor_exported(path, monkeypatch, by_an_earlier_release):
    hugging_face.trainer(max_steps=2, hub_token=SECRET).train()
    with monkeypatch.context() as patch:
        if by_an_earlier_release:
            patch.setattr(secret_files, "masked", lambda name, data, found: data)
        reports = [trajstore.import_checkpoints("out", path) for _ in range(2)]
    assert has_secret(path) == by_an_earlier_release
    for report in () if by_an_earlier_release else reports:
        (line,) = report.left_out
        assert "'hub_token'" in line and SECRET not in line
    trajstore.export(trajstore.Trajectory(path)[-1], "again", format="transformers")
    ours, theirs = (
        torch.load(f"{folder}/training_args.bin", weights_only=False)
        for folder in ("again", "out/checkpoint-2")
    )
    assert (ours.hub_token, theirs.hub_token) == ("***", SECRET)
    assert ours.to_dict() == theirs.to_dict()


def test_a_secret_in_a_models_config_is_not_logged(path):
    trainer = hugging_face.trainer(
        "llama", trajstore.transformers.Callback(path, 2), max_steps=2, hub_token=SECRET
    )
    trainer.model.config.use_auth_token = SECRET
    trainer.train()
    assert not any(map(has_secret, path.parent.glob("run.tar*")))


class Model(lightning.LightningModule):
    def __init__(self, hf_token=None, max_tokens=0):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, number):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize("by_an_earlier_release", [False, True])
def test_lightnings_hyperparameters_are_masked(path, monkeypatch, by_an_earlier_release):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    with monkeypatch.context() as patch:
        if by_an_earlier_release:
            patch.setattr(_secrets, "masked", lambda value, found=None: value)
        callback, model = trajstore.lightning.Callback(path), Model(SECRET, 8)
        trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 4), 4))
        trainer.save_checkpoint("epoch=1.ckpt")
        trajstore.import_checkpoints("epoch=1.ckpt", imported := path.with_name("imported.tar"))
    assert model.hparams.hf_token == SECRET
    assert {has_secret(one) for one in path.parent.glob("*.tar*")} == {by_an_earlier_release}
    for archive, frame in ((path, 1), (path, -1), (imported, -1)):
        trajstore.export(trajstore.Trajectory(archive)[frame], "out.ckpt", force=True)
        loaded = Model.load_from_checkpoint("out.ckpt")
        assert dict(loaded.hparams) == {"hf_token": "***", "max_tokens": 8}


@pytest.fixture
def trained(path):
    """The run, and the model's weights after each step."""
    weights, callback = hugging_face.Weights(), trajstore.transformers.Callback(path, 2)
    hugging_face.trainer("llama", callback, weights, max_steps=4, save_strategy="no").train()
    with trajstore.Trajectory(path) as run:
        yield run, weights.at


def test_export_replaces_the_model_and_its_shards_and_nothing_else(trained, tmp_path):
    (run, weights), folder = trained, tmp_path / "clone"
    hugging_face.spoiled(hugging_face.model()).save_pretrained(folder, max_shard_size=1000)
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    names = [".git/HEAD", "README.md", "checkpoint-500/optimizer.pt", "old/model.safetensors"]
    names += ["my_model.safetensors", "model.safetensors.bak", "model-final.safetensors"]
    own = put_files(folder, *names, "trainer_state.json.txt", "scaler.pt", "rng_state_7.pth")
    next(folder.glob("model-0*")).chmod(0o600)
    for label in ("4", "2"):  # with its state, and then without
        trajstore.export(run[label], folder, format="transformers", force=True)
        trajstore.export(run[label], fresh := tmp_path / label, format="transformers")
        assert contents(folder).keys() == {*contents(fresh), *own}
        assert own.items() <= contents(folder).items()
        hugging_face.assert_has(hugging_face.loaded("llama", folder), weights[int(label)])
        assert (folder / "model.safetensors").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("names", "named"),
    [
        (["config.json", "train.py"], "config.json"),
        (["model.safetensors", "optimizer.pt", "trainer_state.json"], "optimizer.pt"),
        (["adapter_model.safetensors", "adapter_config.json"], "adapter_config.json"),
        (["model.safetensors", "config.json/notes.txt"], "in the way"),
    ],
)
def test_export_refuses_a_folder_that_it_would_harm(trained, tmp_path, names, named):
    own = put_files(folder := tmp_path / "folder", *names)
    with pytest.raises(ExistingFileError, match=named):
        trajstore.export(trained[0]["2"], folder, format="transformers", force=True)
    assert contents(folder) == own
