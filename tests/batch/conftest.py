import json

import pytest


@pytest.fixture
def tree(tmp_path):
    """Writes files by their relative paths, and gives the folder that holds them. What is not text is saved as JSON."""

    def save(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return save
