"""Steps that open a file by its name, so that their ids do not follow it."""

import h5py
from tango import Step

from tango_safeloader import SafeLoaderStep


@Step.register("own")
class Own(Step):
    CACHEABLE = False

    def run(self, path: str):
        return h5py.File(path)["x"]


@Step.register("sum")
class Sum(SafeLoaderStep):
    def run(self, dataset) -> int:
        return sum(batch.item() for batch in self.dataloader(dataset))
