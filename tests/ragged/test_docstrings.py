import doctest

import pytest
import torch

from varlen import ragged


@pytest.mark.parametrize("name", sorted(set(ragged.__all__) - {"TreeReduceIndices"}))
def test_the_examples_are_right(name):
    names = {"torch": torch, **vars(ragged)}
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(ragged, name), globs=names):
        runner.run(test)
    assert (runner.tries > 0, runner.failures) == (True, 0)
