import json
from pathlib import Path

import pytest

from tests.cli.conftest import tokenmill  # noqa: F401


@pytest.fixture
def run_bench(tokenmill, monkeypatch):  # noqa: F811
    """Gives the exit code, all that was printed, and the report."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(command, flags):
        saved = Path("report.json")
        code, out, err = tokenmill("bench", command, "--report-json", saved, *flags.split())
        return code, out + err, json.loads(saved.read_text()) if saved.exists() else None

    return run
