import tempfile

import pytest

from tests.agent.harness import Rank


@pytest.fixture
def start(tmp_path):
    """Starts programs under the agent, and leaves none running."""
    ranks = []

    def start_rank(source, **options):
        ranks.append(Rank(tmp_path / f"rank{len(ranks)}", source, **options))
        return ranks[-1]

    yield start_rank
    for rank in ranks:
        rank.clean_up()


@pytest.fixture(params=["nsys", "torch"])
def backend(request):
    """The options for `start` that choose each backend in turn."""
    return {"nsys": request.getfixturevalue("nsys")} if request.param == "nsys" else {}


@pytest.fixture
def short_tmpdir():
    """For a DataLoader's sockets, whose path pytest's own folders would make too long."""
    with tempfile.TemporaryDirectory() as folder:
        yield {"TMPDIR": folder}
