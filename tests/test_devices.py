"""How networks share a GPU and OpenMP. Mocks stand in for the GPU and for macOS."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import needs
import numpy as np
import pytest
from conftest import SIMULATED
from lightgbm import LGBMRegressor
from threadpoolctl import threadpool_info

import truelift as tl
from truelift.datasets.simulator import Scenario, simulate
from truelift.models import folds


@pytest.fixture(scope="module")
def small():
    return tl.Campaign(simulate(Scenario(1500, features=8, buy_rate=0.2), audience=1).log, **SIMULATED)


@pytest.fixture
def folds_on_threads(monkeypatch):
    """As they are on a large log."""
    in_parallel = folds.in_parallel
    monkeypatch.setattr(folds, "in_parallel", lambda work, tasks, threads=None: in_parallel(work, tasks, 4))


@needs.torch
@pytest.mark.parametrize(("device", "is_shared"), [("cuda:1", False), ("mps", False), ("cpu", True)])
def test_folds_take_turns_on_a_gpu_but_not_on_a_cpu(small, folds_on_threads, monkeypatch, device, is_shared):
    import torch

    from truelift.models.neural import training
    from truelift.models.neural.network import Network

    working, crowds = [], []

    def work():
        working.append(None)
        time.sleep(0.05)
        crowds.append(len(working))
        working.pop()

    def device_named(name):
        work()  # It makes a tensor on the device.
        return torch.device(name)

    def train(architecture, data, members, loss, schedule, rng):
        work()
        return [Network(architecture, architecture.initial(rng)) for _ in members]

    monkeypatch.setattr(training, "device_named", device_named)
    monkeypatch.setattr(training, "train", train)
    threads = torch.get_num_threads()
    tl.CFOR(tl.NCF(device=device)).fit(small)
    assert (max(crowds) > 1) == is_shared
    assert folds.in_parallel(lambda _: torch.get_num_threads(), [0]) == [threads]


@needs.torch
def test_a_graph_is_captured_and_replayed_on_its_own_device(monkeypatch):
    import torch

    from truelift.models.neural import training

    current, steps = {"device": torch.device("cuda:0")}, []

    @contextmanager
    def on_device(device):
        before, current["device"] = current["device"], device
        yield
        current["device"] = before

    def new_stream(device=None):
        return SimpleNamespace(device=device or current["device"], wait_stream=lambda _: None)

    def step():
        steps.append(str(current["device"]))

    first_stream = new_stream()  # Torch keeps one for every capture that names none.
    mock = SimpleNamespace(
        device=on_device,
        Stream=new_stream,
        current_stream=new_stream,
        stream=lambda stream: on_device(stream.device),
        CUDAGraph=lambda: SimpleNamespace(replay=step),
        graph=lambda graph, stream=first_stream, **_: on_device(stream.device),
    )
    monkeypatch.setattr(training, "torch", SimpleNamespace(cuda=mock))
    training._as_graph(step, torch.device("cuda:1"))()
    assert steps == ["cuda:1"] * 4
    assert str(current["device"]) == "cuda:0"


def test_on_macos_a_callers_learner_starts_no_openmp_threads(small, monkeypatch):
    from truelift.models import foreign

    threads = []

    class Watched(LGBMRegressor):
        def fit(self, *data, **options):
            pools = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"]
            threads.append([self.n_jobs, *pools])
            return super().fit(*data, **options)

    monkeypatch.setattr(foreign, "sys", SimpleNamespace(platform="darwin"))
    learner = Watched(n_estimators=2, n_jobs=4, verbose=-1)
    tl.CFOR(learner).fit(small)
    assert np.unique(threads).tolist() == [1]
    assert learner.n_jobs == 4
