"""Stock steps, so that the context comes from `get_context()` alone."""

import itertools
import os

import h5py
import torch
import torch_geometric
from probes import Rows, summary
from tango import step
from tango.format import JsonFormat
from torchdata.stateful_dataloader import StatefulDataLoader

from tango_safeloader import get_context


def stop_and_resume(make_loader):
    whole = summary(make_loader())
    interrupted = make_loader()
    batches = iter(interrupted)
    head = summary(itertools.islice(batches, 3))
    resumed = make_loader()
    resumed.load_state_dict(interrupted.state_dict())
    return {"whole": whole, "head": head, "rest": summary(resumed)}


@step(format=JsonFormat())
def stateful_map(path: str):
    def make_loader():
        options = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
        return StatefulDataLoader(
            Rows(path), 4, num_workers=2, multiprocessing_context=get_context(), **options
        )

    return stop_and_resume(make_loader)


@step(format=JsonFormat())
def stateful_stream(path: str):
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows, self.done = Rows(path), 0

        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            for index in range(worker.id, len(self.rows), worker.num_workers)[self.done :]:
                self.done += 1
                yield self.rows[index]

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    return stop_and_resume(
        lambda: StatefulDataLoader(
            Stream(), 4, num_workers=2, multiprocessing_context=get_context()
        )
    )


@step(format=JsonFormat())
def graphs(path: str):
    class Pairs(torch_geometric.data.Dataset):
        """Graph i has two nodes, whose features are i and -i, and one edge."""

        def __init__(self):
            super().__init__(transform=lambda graph: graph.update({"pid": os.getpid()}))
            self.x = h5py.File(path)["x"]

        def len(self):
            return len(self.x)

        def get(self, index):
            x = torch.tensor(self.x[index])[:, None]
            return torch_geometric.data.Data(x=x, edge_index=torch.tensor([[0], [1]]))

    loader = torch_geometric.loader.DataLoader(
        Pairs(), 4, num_workers=2, multiprocessing_context=get_context()
    )
    return summary(
        {
            "x": torch.stack([graph.x[:, 0] for graph in batch.to_data_list()]),
            "edges": batch.edge_index.T,
            "pid": batch.pid,
        }
        for batch in loader
    )
