"""Layer probes in real training."""

import pytest
import torch

from tests.agent.harness import program
from torchx_prof.rundir.tensor_stats import STATISTICS, merge_files

TRANSFORMER = """
    import hashlib
    from torch.utils.checkpoint import checkpoint

    blocks = [torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True) for _ in range(3)]
    head = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(5))
    net = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList(blocks), "head": head})
    optimizer = torch.optim.AdamW(net.parameters())
    digest = hashlib.sha256()
    for i in range(6):
        optimizer.zero_grad()
        for _ in range(2):
            x = blocks[0](torch.randn(2, 5, 8))
            x = checkpoint(blocks[1], x, use_reentrant=False)
            x = checkpoint(blocks[2], x, use_reentrant=True)
            loss = head(x).square().mean() + x.sum()
            loss.backward()
            digest.update(loss.detach().numpy().tobytes())
        optimizer.step()
    for tensor in net.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    open("digest", "w").write(digest.hexdigest())
"""


def test_losses_and_weights_are_bit_identical(start, nsys):
    bare = (start(program(TRANSFORMER), agent=False).wait().folder / "digest").read_text()
    for backend in ({"nsys": nsys}, {}):
        layers = r"^(blocks|head)\."
        rank = start(
            program(TRANSFORMER), steps="2:5", layers=layers, tensor_stats=STATISTICS, **backend
        ).wait()
        assert (rank.folder / "digest").read_text() == bare
        counts = {
            (row["layer"], row["tensor"]): row["count"] for row in rank.statistics() if row["step"] == 3
        }
        for layer in ("blocks.0", "blocks.1", "blocks.2", "head.0", "head.1"):
            assert counts[layer, "activation"] == counts[layer, "gradient"] == 2 * (2 * 5 * 8)
            assert len(rank.traces()[0].named(f"backward {layer}")) == 3 * 2
        assert backend or rank.traces()[0].crossing() == []


def test_ranges_hold_their_layers_operators_and_no_others(start):
    (trace,) = start(program("train(4)"), steps="2:3", layers=r"^\d$").wait().traces()

    def inside(name, pattern):
        (outer,) = trace.named(name)
        return [r.name for r in trace.named(pattern) if outer.start <= r.start and r.end <= outer.end]

    assert inside("forward 0", "aten::(addmm|relu_)") == ["aten::addmm"]
    assert inside("forward 1", "aten::(addmm|relu_)") == ["aten::relu_"]
    assert inside("backward 1", r"\w+Backward0") == ["ReluBackward0"]
    for name in ("backward 0", "backward 2"):
        assert inside(name, r"\w+Backward0") == ["AddmmBackward0", "TBackward0"]


def test_statistics_of_two_ddp_ranks_equal_torchs(start, tmp_path):
    source = program(f"""
        rank = int(os.environ["RANK"])
        join_process_group(rank, 2, {str(tmp_path / "store")!r})
        ddp = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for i in range(4):
            weights = [p.detach().clone() for p in model[2].parameters()]
            seen = {{"weight": weights, "activation": [], "gradient": []}}
            for microbatch in range(3):
                output = ddp(torch.randn(2 + microbatch, 4) + 10 * rank + microbatch)
                output.square().sum().backward()
                seen["activation"].append(output.detach())
                seen["gradient"].append(2 * output.detach())
            optimizer.step()
            torch.save(seen, f"step{{i}}.pt")
        torch.distributed.destroy_process_group()
    """)
    options = {"steps": "1:3", "layers": "^2$", "tensor_stats": ["mean", "std", "l2_norm"]}
    ranks = [start(source, rank=number, env={"RANK": str(number)}, **options) for number in (0, 1)]
    rows = merge_files([path for rank in ranks for path in rank.wait().files("tensors")])
    assert [(row["step"], row["tensor"]) for row in rows] == [
        (step, tensor) for step in (1, 2) for tensor in ("weight", "activation", "gradient")
    ]
    for row in rows:
        holders = ranks[:1] if row["tensor"] == "weight" else ranks
        parts = [
            part
            for rank in holders
            for part in torch.load(rank.folder / f"step{row['step']}.pt")[row["tensor"]]
        ]
        whole = torch.cat([part.flatten() for part in parts]).double()
        expected = {"count": len(whole), "mean": whole.mean(), "std": whole.std(), "l2_norm": whole.norm()}
        assert row == {
            **row,
            "layer": "2",
            **{k: pytest.approx(float(v), rel=1e-12) for k, v in expected.items()},
        }


def test_probing_one_rank_of_a_sharded_model_adds_no_collective(start, tmp_path):
    source = program(f"""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        join_process_group(int(os.environ["RANK"]), 2, {str(tmp_path / "store")!r})
        mesh = init_device_mesh("cpu", (2,))
        net = torch.nn.Sequential(torch.nn.Sequential(model[0]), model[2])
        for module in (model[0], net):
            fully_shard(module, mesh=mesh)
        model = net
        train(5)
        torch.distributed.destroy_process_group()
    """)
    other = start(source, agent=False, env={"RANK": "1"})
    rank = start(source, steps="2:3", layers="^0", tensor_stats=["max"], env={"RANK": "0"}).wait()
    other.wait()
    weights = {row["layer"]: row["count"] for row in rank.statistics() if row["tensor"] == "weight"}
    # The container sees this rank's shards; the layer itself runs with its whole weights.
    assert weights == {"0": 20, "0.0": 40}


def test_pattern_that_matches_nothing_is_reported_with_the_names(start):
    rank = start(program("train(6)"), steps="1:2,3:4", layers="attention", tensor_stats=["max"]).wait()
    assert rank.sent("note", "text") == ["layers=attention matches no module; the names are: 0, 1, 2"]
    assert rank.log.count("matches no module") == 1
    assert len(rank.traces()) == 2


def test_model_can_be_copied_saved_and_frozen_inside_the_window(start):
    source = program("""
        import copy, gc
        gc.freeze()
        other = torch.nn.Sequential(torch.nn.Linear(1, 1))

        def before(i):
            x = model(torch.ones(1, 4))
            other(x)
            torch.save(model, "model.pt")
            assert b"torchx_prof.agent" not in open("model.pt", "rb").read()
            for twin in (copy.deepcopy(model), torch.load("model.pt", weights_only=False)):
                assert twin(torch.ones(1, 4)) == x

        train(4, before)
    """)
    (trace,) = start(source, steps="2:3", layers="^0").wait().traces()
    assert [r.name for r in trace.named("forward .*")] == ["forward 0", "forward 0#2", "forward 0"]


def test_code_that_is_first_compiled_inside_the_window_compiles_whole_and_once(start):
    source = program("""
        from torch._dynamo.utils import counters
        forward = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for i in range(5):
            work(i, forward)
            optimizer.step()
        assert counters["stats"]["unique_graphs"] == 1, counters
    """)
    rank = start(source, steps="0:2", layers="0", tensor_stats=["max"]).wait()
    assert rank.traces()[0].steps == [0, 1]
    assert "only by compiled" in rank.sent("note", "text")[0]


def test_compiled_block_selective_checkpointing_and_inference_mode(start):
    source = program("""
        from torch.utils import checkpoint
        model[2] = torch.compile(model[2], backend="eager")
        contexts = lambda: checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.sum.default])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for i in range(4):
            x = checkpoint.checkpoint(model[:2], torch.ones(3, 4), use_reentrant=False, context_fn=contexts)
            model[2](x).sum().backward()
            with torch.inference_mode():
                model(torch.ones(1, 4))
            optimizer.step()
    """)
    rank = start(source, steps="2:3", layers="^[02]$", tensor_stats=["max"]).wait()
    counts = {(row["layer"], row["tensor"]): row["count"] for row in rank.statistics()}
    assert [counts[layer, kind] for layer in "02" for kind in ("activation", "gradient")] == [32, 24, 4, 3]
    assert rank.sent("note") == []
