"""A tensor in a reference cycle keeps its memory until Python's collector runs, which a full GPU does not prompt."""

import gc

import pytest
import torch

import interp as ip
from tests import tiny
from tests.devices.calls import CALLS, FAMILY

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.mark.parametrize("engine", ["tuned", "plain"])
@pytest.mark.parametrize("name", ["run", "knockout", "patch estimates", "circuits.edges", "circuits.faithfulness"])
def test_a_call_leaves_no_tensor_to_the_collector(name, engine):
    model = tiny.model(FAMILY)
    with ip.options(engine=engine):
        CALLS[name](model)  # the model's checks of itself are made once
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            CALLS[name](model)
            gc.collect()
            tensors = sum(type(one) is torch.Tensor for one in gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
    assert tensors == 0
