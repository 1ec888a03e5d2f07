"""Reads a page as its user does, and makes the runs that several tests show."""

import json
import re
from urllib.parse import parse_qsl

from tests.analysis import simulated_log
from tests.report.inputs import data_parallel
from tests.report.runs import Run


def sections(page):
    return page.locator("section:visible").evaluate_all("all => all.map(section => section.id)")


def address(page):
    """The page writes it a little after the last change of a drag."""
    page.wait_for_function("() => unwritten === null")
    return dict(parse_qsl(page.evaluate("location.hash.slice(1)")))


def table(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def press(page, selector, *keys):
    page.focus(selector)
    for key in keys:
        page.keyboard.press(key)


def chosen_event(page):
    return page.inner_text("#timeline .readout")


def data_of(path):
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text())[1])


def logged_run(path, steps=400, profiled=range(1, 5)):
    """Steps 0 to 4 are a window. Rank 1 stalls in step 100 and is slow from 250, and rank 2 leaks."""
    parts = simulated_log.healthy(0, 0.1, 0.01)
    parts = simulated_log.with_fault(
        parts, simulated_log.Part(4, "io.py:3 in sync"), lambda *at: at == (1, 100)
    )
    slow = simulated_log.Part(0.08, "train.py:9 in log")
    parts = simulated_log.with_fault(parts, slow, lambda rank, step: rank == 1 and step >= steps * 5 // 8)
    job = simulated_log.SimulatedJob(
        parts, memory=lambda rank, step: (2**30 + (rank == 2) * step * 2**20, 0), profiled=profiled
    )
    run = Run(path, 4).fill(data_parallel(4))
    run.attempt.watch.mkdir()
    for rank, batches in enumerate(job.run(steps).batches):
        (run.attempt.watch / f"rank{rank}.node.steps.jsonl").write_bytes(
            b"".join(b.to_line() for b in batches)
        )
    return path
