import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchx_prof.agent.probes import moments
from torchx_prof.errors import BadInput
from torchx_prof.rundir.tensor_stats import STATISTICS, Key, merge_files, write_file

ACTIVATION = Key(3, "layer", "activation")


def write_rank(path, tensors, wanted=STATISTICS):
    store = moments.MomentStore()
    for key, tensor in tensors:
        store.add(key, tensor)
    write_file(path, wanted, store.fetch())
    return path


@st.composite
def microbatches(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    shape = draw(st.lists(st.integers(0, 6), max_size=3))
    mean, spread = draw(st.sampled_from([0, 1, -50, 1e4])), draw(st.sampled_from([1e-3, 1, 100]))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]))
    tensor = (torch.randn(shape, generator=generator) * spread + mean).to(dtype)
    if tensor.numel() and (odd := draw(st.sampled_from([None, None, None, math.nan, math.inf, -math.inf]))):
        tensor.view(-1)[0] = odd
    return tensor.mT if tensor.dim() > 1 else tensor


@given(st.lists(st.lists(microbatches(), min_size=1, max_size=4), min_size=1, max_size=3))
def test_merged_statistics_equal_torchs_on_the_concatenation(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(moments, "_PIECE", 50)
    ranks[0].append(torch.tensor([0.5, -2.0]))
    whole = torch.cat([tensor.double().flatten() for rank in ranks for tensor in rank])
    paths = [write_rank(tmp_path / str(i), [(ACTIVATION, t) for t in rank]) for i, rank in enumerate(ranks)]
    finite = whole[whole.isfinite()]
    expected = {name: getattr(finite, name)() for name in ("min", "max", "mean", "std")}
    expected |= {"l1_norm": finite.norm(1), "l2_norm": finite.norm(2), "amax": finite.abs().max()}
    assert merge_files(paths) == [
        {
            "step": 3,
            "layer": "layer",
            "tensor": "activation",
            "count": len(whole),
            "non_finite": len(whole) - len(finite),
            **{name: pytest.approx(value.item(), rel=1e-12, abs=1e-10) for name, value in expected.items()},
        }
    ]


def test_measuring_leaves_a_double_tensor_as_it_was(tmp_path):
    tensor = torch.tensor([-1.0, 3.0], dtype=torch.float64)
    write_rank(tmp_path / "a", [(ACTIVATION, tensor)])
    assert tensor.tolist() == [-1.0, 3.0]


def test_copies_of_a_weight_count_once_and_shards_add_up(tmp_path):
    copied, sharded = Key(0, "layer", "weight", "bias"), Key(0, "layer", "weight", "weight")
    ranks = [[(copied, torch.ones(2)), (sharded, torch.full([3], value))] for value in (2.0, 3.0)]
    (row,) = merge_files(write_rank(tmp_path / str(i), rank, ["l1_norm"]) for i, rank in enumerate(ranks))
    assert row == {"step": 0, "layer": "layer", "tensor": "weight", "count": 8, "l1_norm": 17.0}


def test_non_finite_values_show_unasked_and_rows_stay_strict_json(tmp_path):
    (row,) = merge_files([write_rank(tmp_path / "a", [(ACTIVATION, torch.full([2], math.nan))], ["mean"])])
    assert (row["mean"], row["non_finite"]) == (None, 2)
    assert "NaN" not in json.dumps(row) + (tmp_path / "a").read_text()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "statistics": [], "rows": [{}]}', '{"format": 2}'])
def test_unreadable_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "broken.json").write_text(text)
    with pytest.raises(BadInput, match=r"broken\.json"):
        merge_files([tmp_path / "broken.json"])
