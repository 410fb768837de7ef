import collections
import copy

import h5py
import torch
import toy
from tango.common import det_hash

from tango_safeloader import portable

Row = collections.namedtuple("Row", "x")
if __name__ == "__main__":
    file = h5py.File("rows.h5")
    dataset = portable(toy.Calls(lambda index: Row(file["x"][index, 0]), 4))
    assert isinstance(dataset, toy.Calls) and len(copy.deepcopy(dataset)) == 4
    assert det_hash(dataset) == det_hash(copy.deepcopy(dataset))
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    (batch,) = torch.utils.data.DataLoader(dataset, 4, **options)
    print(type(batch) is Row, batch.x.tolist())
