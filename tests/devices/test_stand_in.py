"""Generating and training never mix devices, and never make the host wait in each layer or for each token."""

import json
import subprocess
import sys

import pytest

from ..helpers import ROOT
from ..tiny import NAMES

pytestmark = pytest.mark.slow
# transformers itself asks after each token whether all sequences have ended, and whether the mask has padding.
STOCK_WAITS = ("transformers.generation.", "transformers.masking_utils")


@pytest.fixture(scope="module")
def report(checkpoints):
    command = [sys.executable, "-m", "tests.devices.works", *(f"{name}={checkpoints(name).folder}" for name in NAMES)]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def test_planted_faults_are_noticed(report):
    assert report["planted"] == [2, 3]


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_every_work(report, name, devices):
    findings = report[f"{name} {devices}"]
    assert not isinstance(findings, str), findings
    for work in findings:
        work["per_token"] = [place for place in work["per_token"] if not place.startswith(STOCK_WAITS)]
    clean = {"same": True, "mixed": [], "per_layer": [], "per_token": []}
    assert findings == [{"work": work, **clean} for work in ("generate", "chat", "predict", "train")]
