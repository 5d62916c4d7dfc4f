import os

import pytest
import torch

from kvcache import capture, errors
from kvcache.kernels import routes
from kvcache.tactics import Probe
from tests.harness.graphs import Graphs
from tests.reference import H100

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers fill the cores between them


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _fresh_process():
    torch.manual_seed(0)
    errors.announce.cache_clear()
    errors.mention.cache_clear()


@pytest.fixture(params=["cpu", "generic", "harness", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Each route in turn, as the device that selects it. "harness" is the CUDA route, run on the CPU."""
    stand_ins = {"generic": ("kvcache.kernels.route", "Route"), "harness": ("tests.harness", "HarnessRoute")}
    if request.param in stand_ins:
        monkeypatch.setitem(routes.NATIVE, "cpu", stand_ins[request.param])
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def graphs(device, monkeypatch):
    """What captures graphs on `device`, which is "cuda" or the harness."""
    monkeypatch.setitem(capture.KINDS, "cpu", Graphs)
    return capture.KINDS[device](torch.empty(0, device=device).device)


@pytest.fixture
def h100_probes(monkeypatch):
    """Answers every probe with made-up numbers, as timing the harness would say nothing. Lists the kinds asked for."""
    asked = []

    def run(kind, subject, allowance=None):
        asked.append(kind)
        return Probe(kind, subject.name, *H100[kind])

    monkeypatch.setattr("kvcache.probes.run", run)
    return asked
