"""Corrects the hosts' clocks: the ranks of a collective leave it at about the same time."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchx_prof.analysis.steps import median
from torchx_prof.summary.model import WindowSummary

if TYPE_CHECKING:
    from torchx_prof.analysis.job.matching import Match
    from torchx_prof.analysis.job.model import JobSummary

_Evidence = tuple[WindowSummary, WindowSummary, list[int]]
_Links = dict[WindowSummary, dict[WindowSummary, int]]


class Clocks:
    """Each window has a correction of its own, because clocks drift over a long job."""

    def __init__(self, job: JobSummary, matches: list[Match]) -> None:
        self._origins: dict[WindowSummary, int] = {}
        links = _links(_collective_ends(matches))
        self.basis = "collectives" if links else "host clocks"
        if not links and (links := _links(_step_ends(job))):
            self.basis = "step ends"
        for window in (window for rank in job.ranks for window in rank.windows):
            if window not in self._origins:
                self._spread(window, window.origin_ns, links)

    def origin_ns(self, window: WindowSummary) -> int:
        """The window's time 0, as Unix time on the clock of the lowest rank that it is linked to."""
        return self._origins[window]

    def _spread(self, root: WindowSummary, origin: int, links: _Links) -> None:
        self._origins[root] = origin
        queue = deque([root])
        while queue:
            known = queue.popleft()
            for other, lead in links.get(known, {}).items():
                if other not in self._origins:
                    self._origins[other] = self._origins[known] + lead
                    queue.append(other)


def _links(evidence: Iterator[_Evidence]) -> _Links:
    differences: dict[tuple[WindowSummary, WindowSummary], list[int]] = defaultdict(list)
    for first, other, leads in evidence:
        differences[first, other] += leads
    links: _Links = defaultdict(dict)
    for (one, another), leads in differences.items():
        lead = median(leads)
        links[one][another], links[another][one] = lead, -lead
    return links


def _collective_ends(matches: list[Match]) -> Iterator[_Evidence]:
    for match in matches:
        ends = (match.start + match.duration)[:, :: match.start.shape[1] // 16 + 1]
        for window, leads in zip(match.windows[1:], (ends[0] - ends[1:]).tolist(), strict=True):
            yield match.windows[0], window, leads


def _step_ends(job: JobSummary) -> Iterator[_Evidence]:
    """Rougher, so it is not used where all ranks read one host's clock."""
    hosts = {rank.host for rank in job.ranks if rank.windows}
    if not job.marked or (len(hosts) == 1 and None not in hosts):
        return
    for steps in job.ranks_of_step.values():
        ends = [(s.window, s.window.steps[s.position].start_ns + s.duration_ns) for s in steps.values()]
        for window, end in ends[1:]:
            yield ends[0][0], window, [ends[0][1] - end]
