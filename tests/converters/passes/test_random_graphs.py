"""No pass changes a result. PADCONV_SEEDS=20000 makes this a long search."""

import os

import pytest
from support.random_graphs import RandomGraph
from support.running import check, data, run


@pytest.mark.parametrize("seed", range(int(os.environ.get("PADCONV_SEEDS", 300))))
def test_a_random_graph_keeps_its_results_there_and_back(tmp_path, seed):
    dynamic_batch = seed % 3 == 0
    graph = RandomGraph(seed, dynamic_batch)
    source, (batch, *sizes) = graph.save(tmp_path / "random.onnx"), graph.shapes["x"]
    x = data(3 if dynamic_batch else batch, *sizes, seed=seed)
    want = run(source, x, optimised=False)
    there = check(source, x, want=want, tolerance=1e-4)
    check(there, x, want=want, tolerance=1e-4)
