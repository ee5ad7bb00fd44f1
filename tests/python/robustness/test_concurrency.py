"""Python threads and forked workers that call the multithreaded operators."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import treadle
from operators.catalog import make_example
from operators.harness import Evaluation

pytestmark = pytest.mark.cpu_only


def test_gil_is_released():
    """Python can observe a partly written `out` only if the GIL is released during the `bmm`."""
    a = torch.ones(1, 64, 4096).expand(1000, -1, -1)

    def observes_partial_result(pool):
        out = torch.zeros(1000, 64, 64)
        first, last, is_partial = out.numpy()[0, 0], out.numpy()[-1, -1], False
        future = pool.submit(treadle.bmm, a, a.mT, out=out)
        while not future.done():
            # Read `first` before `last`, or a `bmm` that runs between the reads would count as partial.
            is_partial |= bool(first[0] != 0 and last[0] == 0)
        future.result()
        return is_partial

    with ThreadPoolExecutor(1) as pool:
        assert any(observes_partial_result(pool) for _ in range(20))


@pytest.mark.parametrize("name", ["attention_masked", "nsa_attention", "grouped_matmul"])
def test_threads_with_separate_openmp_teams_share_inputs(name):
    call = make_example(name, torch.bfloat16, n=300)
    expected = call.evaluate()
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[2]) as pool:
        for evaluation in pool.map(lambda _: call.evaluate(), range(6)):
            evaluation.assert_same_bits(expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_data_loader_workers_give_the_same_bits():
    torch.set_num_threads(2)
    calls = [make_example(name, n=300) for name in ["attention", "nsa_attention", "grouped_matmul", "rotary"]]
    # This starts OpenMP threads, which the forked workers do not inherit.
    expected = [call.run() for call in calls]
    loader = DataLoader(
        calls,
        batch_size=None,
        collate_fn=lambda call: call.run(),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    for results, expected_results in zip(loader, expected, strict=True):
        Evaluation(results, {}).assert_same_bits(Evaluation(expected_results, {}))
