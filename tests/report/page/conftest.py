"""A real browser for the page."""

import shutil

import pytest

from tests.needs import unavailable
from tests.report.inputs import RECORDINGS
from torchx_prof.report.api import load_report

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("playwright", "pip install -r tests/report/requirements.txt")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        unavailable("Chromium", "apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report, a comparison or a file. No page may cause an error, a dialog or a request."""
    page, surprises, files = browser.new_page(has_touch=True), [], []
    for kind in ("pageerror", "console", "dialog"):
        page.on(kind, lambda surprise: surprises.append(str(surprise)))
    page.on("request", lambda request: request.url.partition("#")[0] in files or surprises.append(request))

    def open_page(subject, address=""):
        path = subject
        if hasattr(subject, "write_html"):
            subject.write_html(path := tmp_path / f"page{len(files)}.html")
        files.append(path.as_uri())
        page.goto("about:blank")
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    page.close()
    assert surprises == []


@pytest.fixture(scope="session")
def straggler(nsys):
    return load_report(RECORDINGS / "nsys-straggler", nsys=nsys)


@pytest.fixture(scope="session")
def straggler_page(straggler, tmp_path_factory):
    straggler.write_html(path := tmp_path_factory.mktemp("page") / "straggler.html")
    return path
