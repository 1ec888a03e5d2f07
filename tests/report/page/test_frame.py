"""The page as a whole, in a real browser: its address, its widths, its themes and other people's names."""

import html
import itertools
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torchx_prof
from tests.analysis.simulated_hang import SimulatedHang
from tests.report.inputs import NASTY, Kineto, data_parallel, repeated, report_on
from tests.report.page.reading import address, chosen_event, logged_run, press, sections, table
from tests.report.runs import Run
from torchx_prof.report.api import load_report
from torchx_prof.rundir.tensor_stats import Key, Moments, write_file


def test_a_real_job_shows_its_verdict_and_then_every_view(visit, straggler, straggler_page):
    page = visit(straggler_page)
    assert page.inner_text("h1") == straggler.verdict.replace("`", "")
    assert sections(page) == ["ranks", "timeline", "phases", "collectives", "metrics", "averages"]
    assert page.locator("nav a").count() == 1 + len(sections(page))


@pytest.mark.parametrize(
    ("trace", "shown"),
    [
        (Kineto(), ["ranks"]),
        (Kineto().kernel("k", 0, 1), ["ranks", "timeline", "phases", "averages"]),
        (repeated(lambda trace, now: None), ["ranks"]),
    ],
)
def test_views_without_data_are_left_out(visit, tmp_path, trace, shown):
    assert sections(visit(report_on(tmp_path / "job", trace))) == shown


def test_back_and_forward_bring_the_selectors_and_the_figures_together(visit, straggler_page):
    page = visit(straggler_page)

    def shown():
        chosen = [page.input_value(f"#{view} select >> nth=0") for view in ("ranks", "averages", "timeline")]
        return chosen, table(page, "#ranks"), table(page, "#averages"), page.inner_text(".command")

    views = [shown()]
    for view, value in (("ranks", "step time"), ("averages", "cuda_calls"), ("timeline", "7")):
        page.select_option(f"#{view} select >> nth=0", value)
        views.append(shown())
    assert all(one != other for one, other in itertools.pairwise(views))
    for expected in reversed(views[:-1]):
        page.go_back()
        assert shown() == expected
    page.go_forward()
    assert shown() == views[1]
    # Browsers restore a form's fields when they come back from another page.
    page.goto("about:blank")
    page.go_back()
    assert shown() == views[1]


def test_a_link_opens_the_same_view(visit, straggler_page):
    page = visit(straggler_page)
    page.fill("#averages input[type=search]", "nccl")
    page.select_option("#timeline select", "9")
    page.uncheck("#timeline [data-rank='0']")
    press(page, "#timeline canvas", "+", "+", "d")
    assert address(page).keys() == {"view", "averages_filter", "step", "ranks", "from", "to"}

    def shown():
        picture = page.evaluate("document.querySelector('canvas').toDataURL()")
        return picture, page.inner_text("#timeline"), table(page, "#averages")

    before = shown()
    visit(straggler_page, page.evaluate("location.hash"))
    assert shown() == before and len(before[2]) == 1
    assert 0 <= page.locator("#timeline").bounding_box()["y"] < 100


def test_a_mangled_link_opens_the_usual_view(visit, straggler_page):
    words = "view=data&step=99&ranks=x,-1&from=1e99&to=-5&figure=__proto__&page=-3&table=no&gpu=%&gpu_of=a"
    page = visit(straggler_page, f"#{words}&averages_sort=-constructor")
    assert page.input_value("#ranks .figure") == "own work"
    assert page.inner_text(".command").endswith("--ranks 1,0 --steps 10")


@pytest.mark.parametrize("style", ["display:none", *(f"width:{width}px" for width in (0, 1, 40, 67))])
def test_a_frame_with_no_room_neither_freezes_nor_stays_blank(visit, straggler_page, tmp_path, style):
    source = html.escape(straggler_page.read_text())
    (holder := tmp_path / "holder.html").write_text(f'<iframe style="{style}" srcdoc="{source}"></iframe>')
    page = visit(holder)
    frame = page.frames[1]
    assert frame.locator("#ranks .cell").count() == 10
    page.evaluate("document.querySelector('iframe').style = 'width:900px;height:700px'")
    frame.wait_for_function("() => document.querySelector('canvas').width > 800")
    assert page.screenshot(full_page=True)


def test_a_notebook_shows_a_page_whose_links_work(visit, tmp_path):
    report = report_on(tmp_path / "job", *data_parallel(2, data=lambda rank, step: 1 + 30 * rank))
    (holder := tmp_path / "notebook.html").write_text(f"<h1>Cell</h1>{report._repr_html_()}")
    page = visit(holder)
    frame = page.frame_locator("iframe")
    frame.locator("#findings a").first.click()
    assert frame.locator("#timeline input[type=search]").input_value() == "data"
    assert page.url == holder.as_uri() and page.locator("h1").all_inner_texts() == ["Cell"]


def test_text_has_contrast_in_light_and_dark_and_the_timeline_follows(visit, straggler_page):
    page = visit(straggler_page)
    contrast = """([ink, ground]) => {
        const light = name => {
            const probe = document.body.appendChild(document.createElement("i"));
            probe.style.color = `var(--${name})`;
            const [r, g, b] = getComputedStyle(probe).color.match(/\\d+/g).map(n => (n / 255) ** 2.2);
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        return light(ink) / light(ground);
    }"""
    pairs = [(ink, "card") for ink in ("ink", "quiet", "alert", "link", "compute", "communication", "copy")]
    pairs += [("ink", fill) for fill in ("page", "range", "phase-data", "phase-forward", "phase-backward")]
    picture = "document.querySelector('canvas').toDataURL()"
    assert max(page.evaluate(contrast, pair) for pair in pairs) < 1 / 4.4
    light = page.evaluate(picture)
    page.emulate_media(color_scheme="dark")
    assert min(page.evaluate(contrast, pair) for pair in pairs) > 4.4
    page.wait_for_function(f"light => {picture} !== light", arg=light)


def test_a_phone_needs_no_sideways_scrolling(visit, straggler_page, tmp_path):
    logged = load_report(logged_run(tmp_path / "run"))
    for subject in (straggler_page, logged, torchx_prof.diff(logged, logged)):
        page = visit(subject)
        page.set_viewport_size({"width": 340, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_names_stay_text(visit, tmp_path):
    trace = repeated(
        lambda trace, now: trace.kernel(NASTY, now + 50, 50).range(f"{NASTY} get_batch", now, 50)
    )
    run = Run(tmp_path / "run", 1)
    window = run.window(0, trace)
    write_file(
        run.add_file(window, 0, "tensors", "t.json", b""), ["max"], {Key(0, NASTY, "weight"): Moments(1, 1)}
    )
    report = load_report(run.rank(0, window, host=NASTY, notes=[NASTY]).path)
    page = visit(report)
    assert page.text_content("#averages td") == page.text_content("#tensors td") == NASTY
    assert page.text_content("#ranks .host") == NASTY
    assert "</script><img" in page.inner_text("h1")
    page.click("#findings a")
    press(page, "#timeline input[type=search]", "Enter")
    assert "</script><img" in chosen_event(page)
    assert page.locator("img").count() == 0
    assert visit(torchx_prof.diff(report, report)).text_content("#averages td") == NASTY


def test_a_hang_leads_to_its_groups_of_stacks_with_the_cause_first(visit, tmp_path):
    job = SimulatedHang(2, 2, 4, {9: ("host", 0.55)})
    (tmp_path / "dumps").mkdir()
    for rank in range(job.size):
        (tmp_path / f"dumps/nccl_trace_rank_{rank}").write_bytes(pickle.dumps(job.dump(rank)))
    report = load_report(tmp_path / "dumps")
    page = visit(report)
    page.click("#findings a")
    assert address(page) == {"view": "stacks"}
    assert page.locator(".stack").count() == len(report.to_json()["hang"]["groups"]) > 1
    (cause,) = page.locator(".stack.cause h3").all_inner_texts()
    assert cause.startswith("Rank 9") and cause == page.inner_text(".stack h3")


def test_the_page_can_be_made_from_a_zipped_package(tmp_path):
    archive = shutil.make_archive(
        tmp_path / "runtime", "zip", Path(torchx_prof.__file__).parent.parent, "torchx_prof"
    )
    run = Run(tmp_path / "run", 1).fill(data_parallel(1))
    code = f"import sys; sys.path.insert(0, {archive!r}); import torchx_prof as p; print(p.__file__); "
    code += f"p.load_report({str(run.path)!r}).write_html('page.html')"
    assert "runtime.zip" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "function drawTimeline" in (tmp_path / "page.html").read_text()
