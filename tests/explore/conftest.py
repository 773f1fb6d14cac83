import pytest


@pytest.fixture(autouse=True)
def _apart(home, monkeypatch):
    """An empty store, and none of the user's keys or servers."""
    for provider in ("OPENAI", "ANTHROPIC"):
        for name in ("API_KEY", "BASE_URL"):
            monkeypatch.delenv(f"{provider}_{name}", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("burnish.explore.chat._FIRST_PAUSE_S", 0.001)
