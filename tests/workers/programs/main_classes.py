import dataclasses
import enum
import multiprocessing
import pickle
import sys

import toy

from tango_safeloader import SafeDataLoader


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Item:
    colour: Colour

    def factor(self):
        return FACTOR


class Bad(Exception):
    pass


def make(index):
    if index:
        raise Bad("no such row")
    return pickle.loads(pickle.dumps(Item(Colour.RED)))


FACTOR = 1
options = {"collate_fn": list, "num_workers": 1, "start_method": sys.argv[1]}
loader = SafeDataLoader(toy.Calls(make, 2), **options)
batches = iter(loader)
(item,) = next(batches)
FACTOR = 2
assert type(item) is Item and item.colour is Colour.RED and item.factor() == 2
try:
    next(batches)
except Bad as error:
    assert 'main_classes.py", line' in str(error)
    print("caught", multiprocessing.get_start_method(allow_none=True))
