import logging
import os
import tempfile

os.environ["OMP_NUM_THREADS"] = "1"  # test workers and their child processes share the cores
os.environ["GRPC_VERBOSITY"] = "NONE"
os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = os.environ["HF_HUB_OFFLINE"] = "1"
for variable in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("TABIR_")]:
    del os.environ[variable]
# For fixtures that outlive a test. No test may touch the real user's ledgers.
_HOME = tempfile.TemporaryDirectory(prefix="tabir-home-")
os.environ["TABIR_HOME"] = _HOME.name

import pytest


@pytest.fixture(autouse=True)
def logs_reach_caplog(monkeypatch):
    """Undoes the logging set-up of any command that a test ran in this process."""
    from tabir_core.packages import PACKAGES

    monkeypatch.setenv("TABIR_LOG_FORMAT", "text")
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.INFO)


@pytest.fixture(autouse=True)
def own_user_state(monkeypatch, tmp_path_factory):
    """Each test starts as a user whose machine knows no records."""
    monkeypatch.setenv("TABIR_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def same_starting_weights():
    """For modules that a test builds itself. Noise, keys and Poisson draws do not follow this seed."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param
