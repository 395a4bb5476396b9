import functools
import gc
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Between them: biases, parallel blocks, grouped keys, windows, soft caps and norms after a sublayer; and two devices.
QUICK = {"family": ("gpt2", "neox", "llama3", "gemma2"), "placement": ("split",)}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that is repeated over families or devices leaves those outside `QUICK` to `make test-thorough`."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if any(name in given and given[name] not in quick for name, quick in QUICK.items()):
            item.add_marker(pytest.mark.thorough)


def pytest_collection_finish():
    """The imported libraries are a million objects, which the garbage collector would go through again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def pretrained():
    """Loads a real model by name, once. Mark the test `pretrained`."""
    import interp as ip

    return functools.cache(lambda name: ip.load(name, device="cpu"))
