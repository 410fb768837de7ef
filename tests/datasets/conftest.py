import pytest


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Runs the test in a folder of its own, where digests are kept too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path
