"""Real DeepSpeed, on a CPU. What it gathers itself is the judge."""

import logging
import os
from unittest import mock

import pytest
import torch

import trajstore
from tests.support import arrays, ranks, small_trainers
from trajstore import errors
from trajstore._frameworks.registry import to_array


def start():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile
    told, handler = [], logging.Handler()
    handler.emit = lambda record: told.append(record.getMessage())
    logging.getLogger("trajstore").addHandler(handler)
    return deepspeed, told


def config(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 1 << 16, "allgather_bucket_size": 1 << 16}
    zero |= {"stage3_param_persistence_threshold": 100, "stage3_prefetch_bucket_size": 1 << 14}
    return {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, **more}


def engine_of(stage, seed=0, **more):
    net = ranks.model(seed=seed, width=15).to(torch.bfloat16 if more["bf16"]["enabled"] else None)
    return start()[0].initialize(model=net, optimizer=ranks.adam(net), config=config(stage, **more))


def step(engine, number):
    tokens = torch.randint(131, (16,), generator=torch.Generator().manual_seed(number))
    engine.backward(torch.nn.functional.cross_entropy(engine(tokens), tokens.roll(1)))
    engine.step()


def gathered(net):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(net.parameters())):
        return {k: to_array(v) for k, v in net.state_dict().items()}


@pytest.mark.parametrize(
    ("stage", "count", "given"),
    [(1, 2, "engine"), (2, 2, "module"), (3, 1, "module"), (3, 2, "engine"), (3, 3, "module")],
)
def test_frames_have_the_true_weights_and_one_line_says_what_is_left(path, stage, count, given):
    def work():
        told = start()[1]
        engine, optimizer, *_ = engine_of(stage, bf16={"enabled": count == 2})
        source = {"net": engine if given == "engine" else engine.module, "optimizer": optimizer}
        truth, largest, gather = [gathered(engine.module)], [0], torch.distributed.all_gather

        def noting(runs, *rest):
            largest.append(sum(map(len, runs)))
            return gather(runs, *rest)

        with trajstore.Recorder(path, source) as recorder:
            for number in recorder.range(3):
                step(engine, number)
                with mock.patch.object(torch.distributed, "all_gather", noting):
                    recorder.log()
                truth.append(gathered(engine.module))
        for options in ({"resume": True}, {"state": "last"}):
            with pytest.raises(errors.UsageError, match="DeepSpeed's own checkpoints"):
                trajstore.Recorder(path, source, **options).__enter__()
        return truth, told, max(largest)

    (truth, told, largest), *others = ranks.run(count, work)
    assert len(told) == 1 and "DeepSpeed's own checkpoints" in told[0]
    assert not any(one[1] for one in others) and largest < 131 * 15 + count  # one parameter
    assert (truth[0]["up.weight"] != truth[-1]["up.weight"]).any()
    with trajstore.Trajectory(path) as run:
        assert run[0]._stored.reader.is_sharded == (stage == 3 and count > 1)
        for frame, expected in zip(run, truth, strict=True):
            arrays.assert_same_frame(dict(frame.tree()["net"]), expected)
        assert given != "engine" or [frame.step for frame in run] == [0, 1, 2, 3]
    assert not list(path.parent.glob("*.state-*"))


@pytest.mark.parametrize(("stage", "count"), [(0, 1), (2, 2), (3, 1), (3, 2)])
def test_the_next_step_goes_on_from_restored_weights(path, stage, count):
    def work():
        first, second = (engine_of(stage, seed, bf16={"enabled": True})[0] for seed in (0, 1))
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            run.append(first.module if stage else first)
            run.restore(second.module if stage else second)
            if not stage:  # its own float32 copies have more digits than the frame
                run.restore(first)
        if stage == 3 and count > 1:
            with (
                trajstore.Trajectory(f"{path}{ranks.rank()}", "w") as run,
                pytest.raises(errors.UsageTypeError, match="sharded=True"),
            ):
                run.append(first.module)
        for engine in (first, second):
            step(engine, 0)
        arrays.assert_same_frame(gathered(second.module), gathered(first.module))

    ranks.run(count, work)


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_logs_and_resumes_from_deepspeeds_own_checkpoint(path, tmp_path, stage):
    def work(checkpoint):
        import transformers

        from tests.support import hugging_face

        told, truth = start()[1], {}
        os.chdir(tmp_path)

        class Truth(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                truth[str(state.global_step)] = gathered(model)
                if state.global_step == 3 and not checkpoint:
                    control.should_training_stop = True

        settings = {"max_steps": 4, "save_steps": 3, "disable_tqdm": True, "optim": "adamw_torch"}
        settings |= {"per_device_train_batch_size": 4, "deepspeed": config(stage)}
        arguments = transformers.TrainingArguments("out", **settings)
        rows = [{"input_ids": (x := torch.arange(6) + n), "labels": x} for n in range(12)]
        callbacks = [Truth(), trajstore.transformers.Callback(path)]
        torch.manual_seed(0)
        model = hugging_face.model()
        transformers.Trainer(model, arguments, None, rows, callbacks=callbacks).train(checkpoint)
        with pytest.raises(errors.NotFoundError, match="DeepSpeed's own checkpoints"):
            trajstore.transformers.checkpoint(path)
        return truth, told

    truth, told = ranks.run(2, work, None)[0]
    assert len(told) == 1
    truth |= ranks.run(2, work, "out/checkpoint-3")[0][0]
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["0", *truth] == [*"01234"]
        for label, expected in truth.items():
            arrays.assert_same_frame(dict(run.at(label)), expected)
        trajstore.export(run[-1], tmp_path / "exported", format="transformers")
    assert not (tmp_path / "exported/trainer_state.json").exists()


def test_lightning_logs_under_zero_3(path):
    def work():
        import lightning

        told, strategies = start()[1], lightning.pytorch.strategies
        strategies.deepspeed.CUDAAccelerator = lightning.pytorch.accelerators.CPUAccelerator
        cpus = [torch.device("cpu", number) for number in range(2)]
        own = config(3, zero_allow_untested_optimizer=True)
        strategy = strategies.DeepSpeedStrategy(
            config=own, parallel_devices=cpus, process_group_backend="gloo"
        )
        model, callback = small_trainers.Model(), trajstore.lightning.Callback(path)
        small_trainers.fit(model, callback, strategy=strategy, accelerator="cpu", devices=2)
        with pytest.raises(errors.NotFoundError, match="DeepSpeed's own checkpoints"):
            trajstore.lightning.checkpoint(path)
        return gathered(model), told

    truth, told = ranks.run(2, work)[0]
    assert len(told) == 1 and trajstore.Trajectory(path).frames == [*"01234"]
    arrays.assert_same_frame(dict(trajstore.Trajectory(path)[-1]), truth)
