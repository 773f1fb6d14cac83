import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Saves text, or anything else as JSON, as an editor on Windows would."""

    def save(name, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        path = tmp_path / "my sét" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        return path

    return save
