"""A job that resumes at step 50 is profiled in its trainer's numbers."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from tests.agent.harness import Rank, exactly, need, program
from torchx_prof.agent import gpu
from torchx_prof.agent.steps.resumed import ResumedCount

ADAM = """
    optimizer = torch.optim.AdamW(model.parameters())
    state = optimizer.state_dict()
    for index, p in enumerate(model.parameters()):
        state["state"][index] = {"step": torch.tensor(50.0), "exp_avg": 0 * p.data, "exp_avg_sq": 0 * p.data}
"""
LOOP = """
    for i in range(50, 58):
        work(i)
        {}
"""
IN_PLACE = "optimizer.state.update(zip(model.parameters(), state['state'].values()))"


def expect(rank: Rank, first, work):
    assert rank.wait().sent("numbered", "first_step") == [first]
    assert [trace.work for trace in rank.traces()] == [work]


@pytest.mark.parametrize(
    ("restore", "update"),
    [
        ("optimizer.load_state_dict(state)", "optimizer.step()"),
        (IN_PLACE, "optimizer.step()"),
        ("optimizer.load_state_dict(state)", "torchx_prof.step()"),
    ],
    ids=["loaded", "in place", "own steps"],
)
def test_auto_reads_the_optimizer(start, restore, update):
    rank = start(program(ADAM, restore, LOOP.format(update)), steps="10:12,53:55", first_step="auto")
    expect(rank, 50, exactly(53, 54))
    assert rank.sent("closed", "cut") == ["the window 10:12 was over: the job's first step was 50", None]
    assert rank.sent("logged", "batch")[0].rows[0][0] == 50 and rank.sent("note") == []


def test_a_number_under_both_backends(start, backend):
    source = program("optimizer = torch.optim.SGD(model.parameters())", LOOP.format("optimizer.step()"))
    rank = start(source, steps="50:52,55:57", first_step=50, **backend).wait()
    assert [trace.work for trace in rank.traces()] == [exactly(50, 51), exactly(55, 56)]


def test_auto_says_so_where_nothing_keeps_a_count(start):
    rank = start(program("train(6)"), steps="2:4", first_step="auto")
    expect(rank, 0, exactly(2, 3))
    (note,) = rank.sent("note", "text")
    assert "found no step count" in note and "give first_step as a number" in note


@pytest.mark.parametrize(("busy_s", "first"), [(0, 50), (200, 50), (float("inf"), None)])
def test_a_count_on_a_busy_gpu_is_waited_for_with_a_limit(monkeypatch, busy_s, first):
    """torch.cuda is a stand-in, and each look at the stream takes a second."""
    looks, clock = itertools.count(), itertools.count()
    stream = SimpleNamespace(query=lambda: next(looks) >= busy_s)
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(current_stream={2: stream}.get))
    monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=clock.__next__, sleep=lambda _: None))

    class OnGpu(int):
        is_cuda, device = True, 2

    (count := ResumedCount()).built(SimpleNamespace(state={"weight": {"step": OnGpu(50)}}))
    assert count.first_step() == first and next(looks) == min(busy_s + 1, 300)


def after_a_first_run(start, source, **options):
    first = start(program(source), agent=False).wait()
    return start(program(source), env={"RESUME": str(first.folder)}, first_step="auto", **options)


def test_auto_reads_lightnings_trainer(start):
    need("lightning")
    source = """
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model

            def training_step(self, batch, index):
                with torchx_prof.range(f"work {self.global_step}"):
                    return self.net(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        saved = os.environ.get("RESUME") and os.environ["RESUME"] + "/saved"
        trainer = lightning.Trainer(max_steps=14 if saved else 7, barebones=True)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(7, 4)), ckpt_path=saved)
        trainer.save_checkpoint("saved")
    """
    expect(after_a_first_run(start, source, steps="9:11"), 7, exactly(9, 10))


def test_auto_reads_hugging_faces_trainer(start):
    need("transformers")
    source = """
        import transformers

        class Trainer(transformers.Trainer):
            def training_step(self, *args, **kwargs):
                with torchx_prof.range(f"work {self.state.global_step}"):
                    return super().training_step(*args, **kwargs)

        saved = os.environ.get("RESUME") and os.environ["RESUME"] + "/out/checkpoint-4"
        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, n_positions=8, vocab_size=16)
        arguments = transformers.TrainingArguments(
            "out", max_steps=10 if saved else 4, per_device_train_batch_size=2, optim="sgd", use_cpu=True,
            save_steps=4, report_to=[], disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (24, 8))]
        Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train(saved)
    """
    rank = after_a_first_run(start, source, steps="6:7")
    expect(rank, 4, exactly(6))
    rows = [row for batch in rank.sent("logged", "batch") for row in batch.rows]
    # The trainer saves after step 7's update, which is in step 8.
    assert [row[0] for row in rows if any(row[6:7])] == [8]
