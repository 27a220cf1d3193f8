"""Device selection, float32 precision and other process-wide state. CUDA is mocked."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from handful import HandfulError, HandfulWarning
from handful._utils.hardware import select_device
from handful._utils.torch_state import fork_random_state, suppress_logs, use_ieee_float32

BACKENDS = torch.backends
OPERATORS = (BACKENDS.cudnn.conv, BACKENDS.cuda.matmul, BACKENDS.mkldnn.conv, BACKENDS.mkldnn.matmul)
TIMEOUT_SECONDS = 10


def mock_cuda(monkeypatch, capability, architectures):
    monkeypatch.delenv("HANDFUL_DEVICE")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)


def get_precisions():
    return [operator.fp32_precision for operator in OPERATORS]


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [((8, 9), "sm_75 sm_86"), ((9, 0), "sm_90a"), ((12, 1), "sm_90 compute_100"), ((9, 4), "gfx942")],
)
def test_selected_device_has_the_current_cuda_index(monkeypatch, capability, architectures):
    mock_cuda(monkeypatch, capability, architectures)
    assert select_device() == torch.device("cuda", 3)


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (10, 0)])
def test_gpu_without_kernels_falls_back_to_cpu(monkeypatch, capability):
    mock_cuda(monkeypatch, capability, "sm_75 sm_90 sm_120 compute_120")
    with pytest.warns(HandfulWarning, match=f"Using the CPU.*capability {capability[0]}.{capability[1]}"):
        assert select_device() == torch.device("cpu")


def test_requested_gpu_without_kernels_is_an_error(monkeypatch):
    mock_cuda(monkeypatch, (6, 1), "sm_75")
    monkeypatch.setenv("HANDFUL_DEVICE", "cuda:3")
    monkeypatch.setattr(
        torch, "empty", lambda *_, device: type("Tensor", (), {"device": torch.device(device)})
    )
    with pytest.raises(HandfulError, match=r"HANDFUL_DEVICE is 'cuda:3'.*no kernels"):
        select_device()


@pytest.fixture
def reduced_matmul_precision():
    BACKENDS.cuda.matmul.fp32_precision, BACKENDS.mkldnn.matmul.fp32_precision = "tf32", "bf16"
    yield
    BACKENDS.cuda.matmul.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = "none"


def test_ieee_float32_restores_the_settings_after_the_last_thread(reduced_matmul_precision):
    expected_precisions = get_precisions()
    with ThreadPoolExecutor(1) as pool, ExitStack() as worker_contexts:
        with use_ieee_float32():
            pool.submit(worker_contexts.enter_context, use_ieee_float32()).result()
        assert get_precisions() == ["ieee"] * 4
        pool.submit(worker_contexts.close).result()
    assert get_precisions() == expected_precisions


def test_ieee_float32_preserves_inheritance_of_settings():
    with BACKENDS.flags(fp32_precision="tf32"), pytest.raises(ZeroDivisionError), use_ieee_float32():
        raise ZeroDivisionError
    assert BACKENDS.cuda.matmul.fp32_precision == "none"
    assert BACKENDS.cudnn.allow_tf32  # It raises if the settings are inconsistent.


def test_overlapping_threads_get_their_own_seeds_and_restore_the_random_state():
    expected_state, has_entered = torch.get_rng_state(), [threading.Event(), threading.Event()]

    def draw_sample(seed):
        with fork_random_state(seed=seed):
            has_entered[seed].set()
            has_entered[1 - seed].wait(0.1)
            return float(torch.rand(()))

    with ThreadPoolExecutor(2) as pool:
        samples = list(pool.map(draw_sample, (0, 1), timeout=TIMEOUT_SECONDS))
    assert samples == [
        float(torch.rand((), generator=torch.Generator().manual_seed(seed))) for seed in (0, 1)
    ]
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_suppress_logs_restores_the_level_after_the_last_exit():
    logger = logging.getLogger("library")
    with ExitStack() as contexts:
        with suppress_logs("library"):
            contexts.enter_context(suppress_logs("library"))
        assert logger.level == logging.CRITICAL
    assert logger.level == logging.NOTSET
