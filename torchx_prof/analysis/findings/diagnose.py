"""The reasons why a job is slow, each with the time that it costs a step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchx_prof.analysis.findings.communication import communication_findings
from torchx_prof.analysis.findings.hardware import hardware_findings
from torchx_prof.analysis.findings.late_ranks import late_rank_findings
from torchx_prof.analysis.findings.odd_steps import spike_findings
from torchx_prof.analysis.findings.pipeline import pipeline_findings
from torchx_prof.analysis.findings.stalls import stall_findings

if TYPE_CHECKING:
    from torchx_prof.analysis.blame.analysis import JobAnalysis
    from torchx_prof.analysis.findings.finding import Finding

_SOURCES = (
    late_rank_findings,
    pipeline_findings,
    spike_findings,
    stall_findings,
    communication_findings,
    hardware_findings,
)


def find_findings(analysis: JobAnalysis) -> list[Finding]:
    return ranked(finding for source in _SOURCES for finding in source(analysis))


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """The one whose mending saves the most comes first. An unknown saving counts as half the time lost."""

    def order(finding: Finding) -> tuple[int, int]:
        return -finding.worth_ns // (
            1 if finding.saves_ns_per_step is not None else 2
        ), -finding.lost_ns_per_step

    return sorted(findings, key=order)
