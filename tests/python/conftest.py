import zlib

import pytest
import torch

import backend
import treadle


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=list(backend.DEVICES),
        default="cpu",
        help="the backend whose kernels are tested; for `emulator`, put its package on PYTHONPATH",
    )
    parser.addoption(
        "--max-elements",
        type=int,
        metavar="N",
        help="with a backend other than cpu, skip a test if one call's tensors total more than N elements",
    )
    parser.addoption(
        "--one-in", type=int, default=1, metavar="N", help="run a fixed sample of about 1 test in N"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: tests a guarantee of the CPU backend only")
    backend.select_backend(config.getoption("backend"), config.getoption("max_elements"))


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", backend.list_isas(), indirect=True)
    if "library" in metafunc.fixturenames:
        references = ["reference"] if backend.name == "cpu" else []
        metafunc.parametrize("library", [*references, *backend.list_isas()], indirect=True)


def pytest_collection_modifyitems(config, items):
    one_in = config.getoption("one_in")
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % one_in == 0]


def pytest_runtest_setup(item):
    if backend.name != "cpu" and item.get_closest_marker("cpu_only"):
        pytest.skip("applies to the CPU backend only")


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


@pytest.fixture(autouse=True)
def isolated_state():
    """Seeds PyTorch before each test, and restores the thread count and the ISA after it."""
    thread_count, isa = torch.get_num_threads(), treadle.cpu_path()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(thread_count)
    treadle.set_cpu_path(isa)


@pytest.fixture
def isa(request):
    """Runs the test once per ISA that this CPU supports, or once on another backend."""
    backend.select_isa(request.param)
    return request.param
