"""A report, or a comparison of two, as one HTML file that needs no network."""

from __future__ import annotations

from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from torchx_prof.analysis.units import duration, percent
from torchx_prof.report.render.json_documents import encode_json
from torchx_prof.report.render.output import writing
from torchx_prof.report.render.page.content import ReportPage
from torchx_prof.report.render.page.diff import diff_content

if TYPE_CHECKING:
    from torchx_prof.analysis.findings.finding import Finding
    from torchx_prof.report.comparison import Comparison
    from torchx_prof.report.model import ReportModel

MAX_BYTES = 3_000_000
# Of the traces that are read again for the timeline.
MAX_TRACE_BYTES = 2**30
# Until the page fits, its limits are divided by each of these in turn.
_CUTS = (1, 2, 4, 8, 16, 64)
_LIBRARY = [f"lib/{name}.js" for name in ("dom", "state", "chart", "bars", "table")]
_REPORT_VIEWS = ("ranks", "timeline_rows", "timeline_canvas", "timeline", "history", "resources", "metrics")
_VIEWS = {"report.html": _REPORT_VIEWS, "diff.html": ("diff",)}
_FRAME = Markup(
    '<iframe title="torchx-prof" sandbox="allow-scripts" style="width:100%;height:800px;border:0" '
    'srcdoc="{}"></iframe>'
)


def write_html(
    report: ReportModel, path: Path, trace_bytes: int = MAX_TRACE_BYTES, export_s: float | None = None
) -> None:
    """`export_s` is how long nsys may take to export one trace."""
    with writing(path, _files_of(report)) as draft:
        draft.write_bytes(_render("report.html", ReportPage(report, trace_bytes, export_s).content))


def write_diff_html(comparison: Comparison, path: Path) -> None:
    with writing(path, _files_of(comparison.before) + _files_of(comparison.after)) as draft:
        draft.write_bytes(_diff_page(comparison))


def notebook_html(report: ReportModel) -> str:
    """In a frame, so that the page and the notebook keep their styles and scripts to themselves."""
    page = _render("report.html", ReportPage(report, MAX_TRACE_BYTES, None).content)
    return str(_FRAME.format(page.decode()))


def diff_notebook_html(comparison: Comparison) -> str:
    return str(_FRAME.format(_diff_page(comparison).decode()))


def _diff_page(comparison: Comparison) -> bytes:
    return _render("diff.html", lambda cut: diff_content(comparison, cut))


def _files_of(report: ReportModel) -> list[str]:
    return [file for rank in report.job.ranks for file in rank.files]


def _render(name: str, content: Callable[[int], dict[str, Any]]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=duration, code=_with_code, frames=_frames, per_step=_per_step, embedded=_embedded
    )
    scripts = [*_LIBRARY, *(f"views/{view}.js" for view in _VIEWS[name])]
    assets = {"style": Markup(_asset("page.css")), "script": Markup("\n".join(map(_asset, scripts)))}
    for cut in _CUTS:
        page = environment.get_template(name).render(**assets, **content(cut)).encode(errors="replace")
        if len(page) <= MAX_BYTES:
            break
    return page


def _asset(name: str) -> str:
    return (resources.files("torchx_prof.report.render") / f"assets/{name}").read_text(encoding="utf-8")


def _embedded(data: object) -> Markup:
    """Without `<`, no name can end the element that holds the data."""
    return Markup(encode_json(data).decode().replace("<", "\\u003c"))


def _with_code(text: str) -> Markup:
    parts = text.split("`")
    return Markup().join(Markup("<code>{}</code>").format(p) if n % 2 else p for n, p in enumerate(parts))


def _frames(lines: list[str], source: str | None) -> Markup:
    """The line that the verdict names stands out, and torch's own recede."""

    def marked(line: str) -> Markup:
        if line.strip() == source:
            return Markup("<b>{}</b>").format(line)
        return Markup('<span class="quiet">{}</span>' if line.lstrip().startswith("torch/") else "{}").format(
            line
        )

    return Markup("\n").join(map(marked, lines))


def _per_step(finding: Finding, report: ReportModel) -> str:
    step_ns = finding.evidence.get("step_ns")
    if finding.kind == "spikes":
        return "of the mean step"
    words = "in all" if report.job.steady and not report.job.marked else "a step"
    return f"{words} ({percent(finding.worth_ns, step_ns)})" if isinstance(step_ns, int) else words
