import pytest
import torch
from torch.utils.data import DataLoader

import lrsfn
from lrsfn import GrowingBatchSampler
from tests.methods.problems import gradient_norm, logistic


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [3, 6, 12, 24, 48, 96, 100]),
        ({"growth": 1}, [3] * 7),
        ({"power": 2}, [3, 6, 48, 100, 100, 100, 100]),
    ],
)
def test_a_loader_gives_growing_batches_of_distinct_items(options, sizes):
    data = torch.arange(100)
    loader = DataLoader(data, batch_sampler=GrowingBatchSampler(data, 3, 7, **options))
    assert len(loader) == 7
    assert [len(batch.unique()) for batch in loader] == [len(batch) for batch in loader] == sizes


def test_late_sizes_do_not_overflow():
    assert GrowingBatchSampler(50, 2, 10**6, power=3).size(10**5) == 50


def test_a_seed_repeats_and_resumes_and_no_seed_is_independent():
    batches = list(GrowingBatchSampler(1000, 4, 5, seed=1))
    assert list(GrowingBatchSampler(1000, 4, 5, seed=1, start=3)) == batches[3:]
    assert not set(batches[0]) <= set(batches[1])
    assert list(GrowingBatchSampler(1000, 4, 5)) != list(GrowingBatchSampler(1000, 4, 5))


@pytest.mark.parametrize(
    "bad", [{"first": 0}, {"steps": 0}, {"growth": 0.5}, {"power": 0}, {"start": 6}, {"data": []}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        GrowingBatchSampler(**{"data": 10, "first": 2, "steps": 5} | bad)


def test_growth_takes_a_fixed_step_to_the_minimum():
    def final_gradient(growth):
        torch.manual_seed(0)
        w, loss = logistic(rows=2000)
        optimizer = lrsfn.NewtonCG([w], search=None)
        samplers = [GrowingBatchSampler(2000, first, 12, growth=growth) for first in (100, 50)]
        for batches in zip(*samplers, strict=True):
            optimizer.step(*[lambda batch=batch: loss(batch) for batch in batches])
        return gradient_norm(loss, w)

    assert final_gradient(2) < 1e-9 and final_gradient(1) > 1e-2
