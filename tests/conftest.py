import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.needs import need_nsys

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# For the processes that the tests start; see support/spare_gc.pth.
os.environ["TESTS_SPARE_GC"] = "1"
# Many ranks share few cores here, and the idle threads of OpenMP and of numpy would spin on them.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The fixtures that bring whole jobs, a fresh torch process, or a browser.
SLOW_FIXTURES = {"as_a_user", "start", "browser"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    # The quick ones come last, so that all workers finish together.
    items.sort(key=lambda item: [item.get_closest_marker(name) is None for name in ("longest", "slow")])


@pytest.fixture(scope="session", autouse=True)
def signals_as_in_a_terminal():
    """`nohup` and a script's `&` ignore these, and every program that a test starts would inherit that."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def nsys():
    """The path of a current nsys."""
    return need_nsys("2026.1")


@pytest.fixture(scope="session")
def old_nsys():
    return need_nsys("2024.1")


@pytest.fixture(autouse=True)
def no_options_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TORCHX_PROF_")]:
        monkeypatch.delenv(name)
