"""Small files, and short ways to read them, for the tests of the step's keys."""

import copy
import pickle

import h5py
import numpy as np
from tango import Step

from tango_safeloader import SafeDataLoader


def write(path, attrs=(), **datasets):
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs)
        for name, values in datasets.items():
            file[name.replace("__", "/")] = values
    return str(path)


def step(**keys):
    return Step.from_params({"type": "safeloader::hdf5", **copy.deepcopy(keys)}, step_name="data")


def splits(**keys):
    return step(**keys).result()


def column(dataset, key="x"):
    """A field's values, which must be the same by items, by batches and after a pickle."""

    def plain(values):
        return [each.tolist() if hasattr(each, "tolist") else each for each in values]

    items = plain(dataset[index][key] for index in range(len(dataset)))
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        np.testing.assert_equal([v for b in SafeDataLoader(each, 7) for v in plain(b[key])], items)
    return items


def columns(parts, key="x"):
    return {name: column(part, key) for name, part in parts.items()}
