"""An iterable dataset, whose text is given to `python -c`."""

import torch
import toy
from loader_choice import load


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        toy.note_pid()
        return iter(range(torch.utils.data.get_worker_info().id, 6, 2))


print("read", [batch.item() for batch in load(Stream())])
