"""Pinning a library's own batch type, on the simulated device."""

from lightning_dataperf.loader.pinning import Mode, Pinner
from tests.libraries.loaders import scientific


def test_a_pinned_pyg_batch_keeps_its_graphs(cuda, data):
    stock = next(iter(scientific.pyg_loader(data)))
    pinned = next(Pinner(cuda, lambda starts_pass: Mode.PINNED).over(iter([stock.clone()])))
    assert cuda.memory_of(pinned.edge_index) == "pinned"
    assert (type(pinned), pinned.num_graphs, pinned.num_nodes) == (type(stock), stock.num_graphs, stock.num_nodes)
    assert [graph.num_nodes for graph in pinned.to_data_list()] == [graph.num_nodes for graph in stock.to_data_list()]
