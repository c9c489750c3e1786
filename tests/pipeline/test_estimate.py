import numpy as np

from openllm.data.batching.packing import Example, Window
from openllm.data.batching.stream import Step
from openllm.pipeline.estimate import warm_up_part


def test_the_warm_up_takes_only_the_shortest_example_of_two_sequences():
    packs = [[Example((Window(np.ones(size), np.ones(size)),)) for size in sizes] for sizes in ([9, 3], [4, 8], [1])]
    part = warm_up_part(Step(packs, 25, 0))
    assert [[it.size for it in examples] for examples in part.packs] == [[3], [4]] and part.tokens == 7
