import ctypes
import gc
import os
import signal
import sys

import pytest
import torch

MOST_KEPT_BYTES = 1 << 29  # of the card, by a worker between two tests


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _memory_returned():
    """Or a whole run's processes would grow past 20 GB."""
    yield
    if interpreter := sys.modules.get("support.interpreter"):
        interpreter.release()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty store."""
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_sessionstart():
    """A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The imports and the tests themselves last, so no later collection needs to walk them."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def pytest_runtest_logfinish():
    """Leave the card fit for the next test, and for the other workers."""
    if "PYTEST_XDIST_WORKER" not in os.environ or not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)  # a kernel's fault ends the CUDA context, and would fail all later tests. xdist starts another
    if torch.cuda.memory_reserved() > MOST_KEPT_BYTES:
        sys.last_value = sys.last_exc = sys.last_traceback = None  # a failed test's frames hold its tensors
        gc.collect()
        torch.cuda.empty_cache()
