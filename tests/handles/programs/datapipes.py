"""A datapipe that holds a lambda."""

import sys

if sys.argv[1] == "stock":  # Tango brings dill, which torch would use. The report had none.
    sys.modules["dill"] = None

import toy
from loader_choice import load
from torch.utils.data.datapipes.iter import IterableWrapper


def scale(x):
    toy.note_pid()
    return 10 * x


pipe = IterableWrapper(range(6)).sharding_filter().map(lambda x: scale(x))
print("read", [batch.item() for batch in load(pipe)])
