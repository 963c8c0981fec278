import gc
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("CONVOPT_TEST_EXAMPLES", "8")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    """Spare every later garbage collection a visit to all the modules and tests."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CONVOPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def small_models_stay(monkeypatch):
    """Most tests' models are a few layers. Handed to onnxruntime, they would test nothing here."""
    monkeypatch.setattr("convopt.compiler.partition._FEW_LAYERS", 0)
