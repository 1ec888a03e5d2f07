"""Kineto's export is told from one that a full disk cut short, however that torch lays it out."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from torchx_prof.agent.backends import kineto_file
from torchx_prof.agent.backends.kineto_marks import KinetoMarks

EVENTS = '{\n  "traceEvents": [\n  {\n    "name": "Record Window End", "ph": "i", "ts": 1.5\n  }\n  ],'
ENDINGS = {
    "2.6": '\n  "traceName": "t.json",\n  "displayTimeUnit": "ms",\n  "baseTimeNanoseconds": 17908570\n}',
    "2.13": '"traceName": "t.json" }',
}


def export(text, path):
    profiler = SimpleNamespace(export_chrome_trace=lambda raw: Path(raw).write_text(text))
    kineto_file.export(profiler, str(path), None, KinetoMarks())


@pytest.mark.parametrize("torch", ENDINGS)
def test_only_a_whole_export_is_kept(torch, tmp_path):
    whole, path = EVENTS + ENDINGS[torch], tmp_path / "window0.pt.trace.json"
    for length in range(len(whole)):
        with pytest.raises(OSError, match="could not write its trace"):
            export(whole[:length], path)
    assert list(tmp_path.iterdir()) == []
    export(whole, path)
    assert json.loads(path.read_text()) == json.loads(whole)
