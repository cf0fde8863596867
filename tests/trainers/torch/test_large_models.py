"""What people do to fit a model on a GPU: QLoRA, offloading and 8-bit optimizers, all real."""

import accelerate
import bitsandbytes
import peft
import pytest
import torch
import torchao.optim
import torchao.quantization
import transformers
from torch import nn

import trajstore
from tests.support import small_trainers
from tests.support.same import assert_same
from trajstore import errors

pytestmark = pytest.mark.usefixtures("eagerly")


@pytest.fixture
def eagerly():
    with torch.compiler.set_stance("force_eager"):  # torchao would need a C++ compiler
        yield


def network(kind, folder, seed=0):
    torch.manual_seed(seed)
    first = nn.Linear(128, 128).requires_grad_(False)
    if kind == "4 bits":
        first = bitsandbytes.nn.Linear4bit(128, 128, bias=False, quant_type="nf4")
    elif kind == "8 bits":
        first = bitsandbytes.nn.Linear8bitLt(128, 128, bias=False, has_fp16_weights=False)
    net = nn.Sequential(first, nn.Linear(128, 64)).to("cpu")  # which quantizes
    if kind == "offloaded":
        return accelerate.dispatch_model(net, {"0": "disk", "1": "cpu"}, offload_dir=folder)
    return net


def train(path, net, epochs, make=torch.optim.AdamW, **options):
    optimizer = make(net[1].parameters(), 0.01)
    parts = {"net": net, "optimizer": optimizer}
    with trajstore.Recorder(path, parts, resume=True, **options) as recorder:
        for epoch in recorder.range(epochs):
            rows = torch.randn(4, 128, generator=torch.Generator().manual_seed(epoch))
            net(rows).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            recorder.log()
    return net[1].state_dict()


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        *((kind, torch.optim.AdamW) for kind in ("4 bits", "8 bits", "offloaded")),
        *(("plain", make) for make in (torchao.optim.AdamW8bit, torchao.optim.AdamW4bit)),
        ("4 bits", bitsandbytes.optim.AdamW8bit),
    ],
)
def test_a_recorder_resumes_like_an_unbroken_run(path, tmp_path, kind, make):
    train(path, network(kind, tmp_path / "a"), 2, make)
    resumed = train(path, network(kind, tmp_path / "b"), 5, make)
    assert_same(resumed, train(tmp_path / "other.tar", network(kind, tmp_path / "c"), 5, make))
    if kind == "offloaded":
        stored = trajstore.Trajectory(path)[-1].tree("torch")["net"]
        assert_same(stored["0.weight"], network("plain", None)[0].weight.detach())


@pytest.mark.parametrize("kind", ["4 bits", "offloaded"])
@pytest.mark.parametrize("options", [{}, {"tolerance": 0.1}, {"dtype": "bfloat16"}])
def test_a_base_that_cannot_be_loaded_is_compared(path, tmp_path, kind, options):
    with trajstore.Trajectory(path, "w", **options) as run:
        run.append(network(kind, tmp_path / "a"))
        nn.init.zeros_((same := network(kind, tmp_path / "b"))[1].weight)
        run.restore(same)
        assert torch.equal(same[1].weight, run[0].tree("torch")["1.weight"].float())
        before = (other := network(kind, tmp_path / "c", seed=1))[1].weight.clone()
        with pytest.raises(errors.ModelError, match=r"0\.weight.*can only be compared"):
            run.restore(other)
        assert torch.equal(other[1].weight, before)
        assert "0.weight" in run.restore(other, strict=False).mismatched
        assert torch.equal(other[1].weight, same[1].weight)


def language_model(kind, folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    places = dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    options = {"device_map": places | {"model.layers.0": "disk", "model.layers.1": "cpu"}}
    if kind == "qlora":
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"device_map": "cpu", "quantization_config": quantization}
    base = transformers.LlamaForCausalLM.from_pretrained(
        folder, **options if kind != "plain" else {}
    )
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=[1])
    return base if kind == "plain" else peft.get_peft_model(base, lora)


@pytest.mark.parametrize("kind", ["qlora", "offloaded", "plain"])
def test_trainer_resumes_and_refuses_another_base(path, tmp_path, kind):
    class Stop(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                raise KeyboardInterrupt

    def run(archive, *callbacks, seed=0):
        settings = {"max_steps": 4, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        settings["optim"] = "adamw_torch_8bit" if kind == "plain" else "adamw_torch"
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.01, **settings)
        rows = [{"input_ids": (x := torch.arange(6) + n), "labels": x} for n in range(12)]
        model = language_model(kind, tmp_path / "base", seed)
        callbacks = [trajstore.transformers.Callback(archive, base=False), *callbacks]
        trainer = transformers.Trainer(model, arguments, None, rows, callbacks=callbacks)
        trainer.train(trajstore.transformers.checkpoint(archive))
        return {name: one for name, one in model.named_parameters() if one.requires_grad}

    with pytest.raises(KeyboardInterrupt):
        run(path, Stop())
    if kind != "plain":
        with pytest.raises(errors.UsageError, match=r"run\.tar"):
            run(path, seed=1)
    assert_same(run(path), run(tmp_path / "unbroken.tar"))


def test_a_model_without_values_is_refused_on_entering(path):
    with pytest.raises(errors.UsageTypeError, match=r"'weight'.*meta device"):
        trajstore.Recorder(path, nn.Linear(2, 2, device="meta")).__enter__()


class Projecting(torch.optim.SGD):
    """It keeps an object of its own in its state, as GaLore's does."""

    steps = 0

    def step(self, closure=None):
        closure and closure()
        type(self).steps += 1
        self.state[self.param_groups[0]["params"][0]]["projector"] = object()


@pytest.mark.parametrize("trainer", ["own", "lightning", "transformers"])
def test_state_that_cannot_be_stored_is_refused_at_the_first_step(path, monkeypatch, trainer):
    monkeypatch.setattr(Projecting, "steps", 0)

    def run(**options):
        if trainer == "own":
            train(path, network("plain", None), 3, Projecting, period=3, **options)
        elif trainer == "lightning":
            model = small_trainers.Model()
            model.configure_optimizers = lambda: Projecting(model.parameters(), 0.1)
            small_trainers.fit(model, trajstore.lightning.Callback(path, **options))
        else:
            own = small_trainers.trainer_of(trajstore.transformers.Callback(path, 8, **options))
            own.optimizer = Projecting(own.model.parameters(), 0.1)
            own.train()

    with pytest.raises(errors.UsageTypeError, match=r"Projecting.*projector.*keep_states=0"):
        run()
    assert Projecting.steps == 1
    if trainer != "own":
        run(keep_states=0)
        assert len(trajstore.Trajectory(path)) > 1


def test_lightning_resumes_with_an_8_bit_optimizer(path, tmp_path):
    def run(archive, epochs):
        torch.manual_seed(0)
        model = small_trainers.Model()
        model.wide = nn.Linear(128, 128)
        model.training_step = lambda *_: model.wide(torch.ones(128)).square().mean()
        model.configure_optimizers = lambda: torchao.optim.AdamW8bit(model.wide.parameters())
        callback, resume = trajstore.lightning.Callback(archive), trajstore.lightning.checkpoint
        small_trainers.fit(model, callback, resume=resume(archive), max_epochs=epochs)
        return model.state_dict()

    run(path, 1)
    assert_same(run(path, 2), run(tmp_path / "unbroken.tar", 2))


def test_adapters_over_torchaos_weights_are_exported(path, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"])
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    int8 = torchao.quantization.Int8WeightOnlyConfig()
    torchao.quantization.quantize_(model.base_model.model.model.layers[0].mlp, int8)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    rows = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}]
    callbacks = [trajstore.transformers.Callback(path, base=False)]
    arguments.save_strategy = "no"
    transformers.Trainer(model, arguments, None, rows, callbacks=callbacks).train()
    with trajstore.Trajectory(path) as run:
        trajstore.export(run[-1], tmp_path / "out", format="transformers")
    assert_same(peft.load_peft_weights(tmp_path / "out"), peft.get_peft_model_state_dict(model))
