"""The keys of model providers. They are read here, sent to the server that the user named, and put nowhere else."""

import os

VARIABLES = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}
_SHORTEST = 8  # a local server is often given a stand-in such as "x", and removing that would garble code

_withdrawn: dict[str, str] = {}


def key_of(provider: str) -> str:
    return os.environ.get(VARIABLES[provider], _withdrawn.get(provider, "")).strip()


def withdraw() -> None:
    """For a command: take the keys out of its environment, which the baselines and a kept winner would inherit."""
    _withdrawn.update({provider: os.environ.pop(name) for provider, name in VARIABLES.items() if name in os.environ})


def server_of(provider: str) -> str:
    """The address in the variable that the provider's own SDK reads, if that is set."""
    return os.environ.get(f"{provider.upper()}_BASE_URL", "").strip()


def scrubbed(text: str) -> str:
    """Fit to be stored and shown: without keys, which a server may echo, and without what UTF-8 cannot encode."""
    for key in map(key_of, VARIABLES):
        if len(key) >= _SHORTEST:
            text = text.replace(key, "[key]")
    return text.encode(errors="replace").decode()
