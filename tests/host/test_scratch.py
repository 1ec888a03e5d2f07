import pytest

from torchx_prof.host import scratch


@pytest.mark.parametrize(
    ("kinds", "var_tmp_mb", "first"),
    [
        ({"/tmp": "tmpfs"}, 9000, "/var/tmp"),
        ({"/tmp": "tmpfs"}, 100, "/tmp"),
        ({"/tmp": "tmpfs", "/var/tmp": "nfs4"}, 9000, "/tmp"),
        ({}, 9000, "/tmp"),
    ],
)
def test_a_roomy_local_disk_comes_before_memory(monkeypatch, kinds, var_tmp_mb, first):
    monkeypatch.setattr(
        scratch, "file_system", lambda path: {"/dev/shm": "tmpfs", **kinds}.get(str(path), "ext4")
    )
    monkeypatch.setattr(scratch, "free_mb", lambda path: var_tmp_mb if path == "/var/tmp" else 9000)
    assert scratch.candidates(None, {})[0] == first
    assert scratch.candidates("/tmp/mine", {}) == ["/tmp/mine"]


def test_memory_is_known_by_its_mount(tmp_path):
    (tmp_path / "link").symlink_to("/dev/shm")
    assert scratch.file_system(tmp_path / "link" / "not-yet") == "tmpfs"
