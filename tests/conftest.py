import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined


def pytest_collection_modifyitems(items):
    """The longest file goes first, so that the other process is not left waiting for it."""
    items.sort(key=lambda item: item.path.name != "test_compile.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu") and HAS_GPU:
        torch.cuda.empty_cache()  # other processes of the same run share the card


@pytest.fixture(scope="session", autouse=True)
def own_record_of_trials(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENMILL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def kernel_device(device, monkeypatch):
    """Where Triton kernels run: the GPU, or the interpreter on a machine without one."""
    pytest.importorskip("triton")
    from tests.support.interpreter import mend_interpreter
    from tokenmill.kernels.launch import forcing_triton

    if device == "cpu" and HAS_GPU:
        pytest.skip("kernels are compiled, not interpreted, on a machine with a GPU")
    mend_interpreter(monkeypatch)
    torch.manual_seed(0)
    with forcing_triton(True):
        yield device


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def kernel_dtype(request, kernel_device):
    if request.param == "bfloat16" and kernel_device == "cpu":
        pytest.skip("the interpreter has no bfloat16 arithmetic")
    return getattr(torch, request.param)


@pytest.fixture(scope="session")
def checkpoints():
    """Tiny checkpoints written by real quantizers."""
    default = Path(__file__).parents[2] / "shared" / "checkpoints"
    folder = Path(os.environ.get("TOKENMILL_TEST_CHECKPOINTS", default))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"no test checkpoints in {folder}; set TOKENMILL_TEST_CHECKPOINTS")
    return folder
