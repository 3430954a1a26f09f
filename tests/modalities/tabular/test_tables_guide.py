import re
import shlex

import pytest
from conftest import ROOT
from typer.testing import CliRunner

from netmark.cli import app


@pytest.mark.xdist_group("estimators")
def test_the_guide_runs_as_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tables.md").read_text("utf-8"), re.M | re.S))
    exec(blocks["python"], {})
    results = [CliRunner().invoke(app, shlex.split(line)[1:]) for line in blocks["bash"].splitlines()]
    assert [result.exit_code for result in results] == [0, 0, 0], [result.output for result in results]
    assert "carries this key's mark" in " ".join(results[-1].output.split())
