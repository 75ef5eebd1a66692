import gc
import os
import signal

import pytest
import torch as th
from hypothesis import settings

os.environ["WANDB_ERROR_REPORTING"] = "false"
th.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def temporary_signing_key(tmp_path_factory):
    """No test writes a key to the user's configuration directory."""
    os.environ["SB3_QEXT_KEY_FILE"] = str(tmp_path_factory.mktemp("signing") / "key")


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """No test can observe a power failure. ``fstat`` also rejects an invalid descriptor, and does no disk I/O."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture
def short_support_refit(monkeypatch):
    """Limit L-BFGS in a categorical head's refit, for tests that do not check the accuracy of its Q-values."""
    monkeypatch.setattr("sb3_qext.learning.support_refit.MAX_ITERATIONS", 2)


def pytest_configure(config):
    # Many tests compare with SB3's classes or NumPy to the last bit, which holds on the CPU only.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # Without a device, torch queues each of these calls with a formatted traceback, which takes milliseconds.
    for device_module in (th.cuda, th.xpu, th.mtia):
        device_module.manual_seed_all = lambda seed: None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported modules from garbage collection, since each full collection would traverse all of torch."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    # Extension modules report the objects that are still frozen at exit as leaks.
    gc.unfreeze()
