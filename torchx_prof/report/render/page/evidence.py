"""Leads from each finding to the views that prove it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlencode

from torchx_prof.report.render.page.focus import Focus, step_id

if TYPE_CHECKING:
    from torchx_prof.analysis.findings.finding import Finding


class Link(NamedTuple):
    text: str
    address: str


class _View(NamedTuple):
    name: str
    text: str
    settings: tuple[tuple[str, str], ...] = ()


_TIMELINE = _View("timeline", "")
_STACKS = _View("stacks", "Stacks")
_WHOLE_RUN = _View("history", "Step times of the whole run")
_OWN_WORK = _View("ranks", "Each rank's own work", (("figure", "own work"),))
_STEP_TIME = _View("ranks", "Each step's time", (("figure", "step time"),))
_PHASES = _View("phases", "Where the time goes")
_COLLECTIVES = _View("collectives", "Collectives")
_METRICS = _View("metrics", "GPU metrics")
_MEMORY = _View("memory", "Memory")
_KERNELS, _CALLS, _COPIES = (
    _View("averages", text, (("table", table),))
    for table, text in (("kernels", "Kernels"), ("cuda_calls", "CUDA calls"), ("copies", "Copies"))
)
# The best first. A view that the page lacks is passed over.
_VIEWS = {
    "hang": (_STACKS,),
    "failure": (_STACKS,),
    "straggler": (_TIMELINE, _OWN_WORK),
    "imbalance": (_OWN_WORK, _TIMELINE),
    "pipeline_imbalance": (_TIMELINE, _OWN_WORK),
    "pipeline_bubble": (_TIMELINE,),
    "spikes": (_TIMELINE, _WHOLE_RUN),
    "slowdown": (_WHOLE_RUN, _TIMELINE),
    "memory_growth": (_MEMORY,),
    "input_stall": (_TIMELINE, _PHASES),
    "exposed_communication": (_COLLECTIVES, _TIMELINE),
    "slow_link": (_COLLECTIVES, _TIMELINE),
    "synchronisation": (_TIMELINE, _CALLS),
    "launch_bound": (_TIMELINE, _KERNELS),
    "pageable_copies": (_TIMELINE, _COPIES),
    "copies": (_TIMELINE, _COPIES),
    "idle_tensor_cores": (_KERNELS, _METRICS),
    "throttling": (_METRICS,),
    "unexplained_idle": (_TIMELINE, _METRICS),
}


def links_of(finding: Finding, focus: Focus, views: Collection[str]) -> list[Link]:
    found = [
        link
        for view in _VIEWS.get(finding.kind, (_TIMELINE, _PHASES))
        for link in _link(view, finding, focus, views)
    ]
    for view in (_WHOLE_RUN, _STEP_TIME):
        found = found or list(_link(view, finding, focus, views))
    return found


def _link(view: _View, finding: Finding, focus: Focus, views: Collection[str]) -> Iterator[Link]:
    if view.name not in views:
        return
    text, settings = view.text, dict(view.settings)
    if view is _TIMELINE:
        key = focus.spike_of(finding) if finding.kind == "spikes" else next(iter(focus.steps))
        # A slowdown that no window lies in is not in any trace.
        if key is None or (finding.kind == "slowdown" and "window" not in finding.evidence):
            return
        ranks, where = focus.ranks_for(finding), finding.where
        settings = {"step": step_id(key), "ranks": ",".join(map(str, ranks))}
        if place := where.source or where.range or where.phase:
            settings["find"] = place
        text = "The timeline" if key[0] is None else f"Step {key[0]} in the timeline"
    elif view is _METRICS and finding.ranks:
        settings = {"gpu_of": str(focus.ranks_for(finding)[0])}
    yield Link(text, "#" + urlencode({"view": view.name, **settings}, safe=","))
