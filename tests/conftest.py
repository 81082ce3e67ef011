import contextlib
import gc

import pytest
import torch
from harness import DEVICE, IS_DETERMINISTIC, ON_MOCK, pytorch_state
from lowtide._engine import session

# The engine's tests, which every device and every supported PyTorch has to pass.
CORE = [
    f"test_{name}.py"
    for name in (
        *("accelerator", "attach", "budget", "checkpoint", "chunked", "compiled", "fallbacks"),
        *("compat", "failures", "gpu_models", "interrupts", "random_programs", "tiling"),
        *("chunked_check", "offload", "passthrough", "traps_*"),
    )
]
# These need the mock GPU with values, and join the core suite there.
MOCK_ONLY = [
    f"mockgpu/{name}.py"
    for name in ("computing", "faults", "lean", "passing", "refusals", "stream_order", "transfers")
]


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="collect only the core suite")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "cpu(*devices): runs on the CPU in place of these, or of any"
    )
    config.addinivalue_line("markers", "slow: takes half a minute or more, so CI leaves it out")
    for pattern in MOCK_ONLY if ON_MOCK else []:
        config.addinivalue_line("python_files", pattern)
    if IS_DETERMINISTIC:
        torch.use_deterministic_algorithms(True, warn_only=True)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("core") and collection_path.is_file():
        return not any(map(collection_path.match, CORE + MOCK_ONLY)) or None
    return None


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Tests collect garbage often, and a pass over all the imported libraries takes a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def settable_flags(monkeypatch):
    """PyTorch's own test helpers, which the sweeps import, forbid setting a backend's flags."""
    monkeypatch.setitem(
        torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True
    )


@pytest.fixture(autouse=True)
def leaves_no_trace(request):
    """Each test runs on the device under test, and leaves PyTorch and the tape as they were."""
    before = pytorch_state()
    marker = request.node.get_closest_marker("cpu")
    on_cpu = DEVICE == "cpu" or (marker and DEVICE in (marker.args or [DEVICE]))
    torch.manual_seed(0)
    if DEVICE == "cuda":
        # Blocks that earlier tests left in the cache would round this one's allocations.
        torch.cuda.empty_cache()
    with contextlib.nullcontext() if on_cpu else torch.device(DEVICE):
        yield
    assert pytorch_state() == before
    if session.recorder().record_count():
        # A backward raises before autograd's thread has let go of its graph. The next one waits.
        with torch.enable_grad():
            torch.ones(1, device=DEVICE, requires_grad=True).sum().backward()
        gc.collect()
        assert request.session.testsfailed or session.recorder().record_count() == 0


@pytest.fixture(autouse=ON_MOCK)
def keeps_streams_in_order():
    """No test leaves a race, or launches a kernel for which the mock computes no values."""
    import mockcuda

    lost = mockcuda.lost_launches()
    yield
    # Work that one test leaves in flight is no concern of the next.
    torch.cuda.synchronize()
    assert mockcuda.take_races() == []
    assert mockcuda.lost_launches() == lost


@pytest.fixture
def tiers(tmp_path):
    """The options that let a budget offload on the device under test."""
    return {"disk": tmp_path} if DEVICE == "cpu" else {}


@pytest.fixture
def small_workspaces():
    """cuBLAS takes up to 32 MiB for each product, which is more than most tests' whole steps."""
    names = ("cublas_workspace_size", "cublaslt_workspace_size") if DEVICE == "cuda" else ()
    with contextlib.ExitStack() as stack:
        # A PyTorch that lacks these keeps its workspace, so that it is no part of a step.
        for size in filter(None, (getattr(torch.backends.cuda, it, None) for it in names)):
            stack.callback(size, size())
            size(16 * 1024)
        yield
