"""The store through which the ranks gather their values."""

from concurrent.futures import ThreadPoolExecutor

from actors_engine.gpu.parallel.store import Store
from actors_engine.gpu.parallel.world import World
from actors_engine.protocol.config.engine import EngineConfig


def test_ranks_keep_nothing_of_what_they_have_gathered():
    """They gather several times at each update of the weights."""
    config = EngineConfig(model="any", tensor_parallel_size=2)
    stores = [Store(lambda entry, rank=rank: stores[1 - rank].receive(entry)) for rank in range(2)]

    def gather(rank):
        return World(config, rank, stores[rank], "").all_gather_object(f"from {rank}")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(gather, range(2))) == [["from 0", "from 1"]] * 2
    assert [store._entries for store in stores] == [{}, {}]
