"""A group holds one run, and a resume is exact, on several processes too."""

import pytest
import torch

import trajstore
from tests.support import ranks
from tests.support.same import assert_same
from trajstore.errors import UsageError


def train(path, way, seed, steps, rate=0.01, **options):
    net = ranks.model(way, seed, width=4)
    parts = {"model": net, "optimizer": torch.optim.AdamW(net.parameters(), rate, foreach=False)}
    with trajstore.Recorder(path, parts, **options) as recorder:
        for step in recorder.range(steps):
            recorder.log({"loss": ranks.train(net, parts["optimizer"], step)})
    return ranks.whole(net)


@pytest.mark.parametrize("way", ["fsdp2", "ddp"])
def test_both_runs_resume_and_every_rank_is_refused_a_change(tmp_path, path, way):
    def work():
        train(path, way, 0, 2), train(path, way, 1, 1)
        with pytest.raises(UsageError, match=r"lr was 0\.01 and is 0\.5"):
            train(path, way, 1, 3, rate=0.5, resume=True)
        for seed, group in enumerate(["earlier-1", None]):
            resumed = train(path, way, seed, 3, group=group, resume=True)
            assert_same(resumed, train(tmp_path / f"{seed}.tar", way, seed, 3))
        return True

    assert ranks.run(2, work) == [True, True]
    assert {k: one.frames for k, one in trajstore.groups(path).items()} == {None: 4, "earlier-1": 4}
    assert trajstore.verify(path).ok


def test_accelerate_on_two_processes(tmp_path):
    def script(name, stop, in_parts, by_step):
        import accelerate

        options = accelerate.DataLoaderConfiguration(
            use_stateful_dataloader=by_step, use_seedable_sampler=by_step
        )
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=options)
        accelerate.utils.set_seed(0, device_specific=True)
        rows = torch.arange(96.0).reshape(24, 4).sin()
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        parts = {"model": model, "optimizer": optimizer} | ({"loader": loader} if in_parts else {})
        endless = (batch for _ in range(9) for batch in loader)
        with trajstore.Recorder(tmp_path / name, parts, resume=True) as recorder:
            for count in recorder.range(7):
                for batch in [next(endless)] if by_step else loader:
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step(), optimizer.zero_grad()
                if count == stop:
                    raise KeyboardInterrupt
                recorder.log()
        assert accelerator.num_processes == 2
        return model.state_dict()

    def work():
        for number, case in enumerate([(True, False), (False, False), (True, True), (False, True)]):
            for stop in (3, 4):
                with pytest.raises(KeyboardInterrupt):
                    script(f"b{number}.tar", stop, *case)
                torch.distributed.barrier()
            assert_same(*(script(f"{one}{number}.tar", None, *case) for one in "ba"))
        return True

    assert ranks.run(2, work) == [True, True]
