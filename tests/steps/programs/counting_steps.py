"""Steps that report the worker settings that they were given."""

import toy

from tango_safeloader import SafeLoaderStep, safeloader_step


class Count(SafeLoaderStep):
    def run(self, rows: int) -> list:
        loader = self.dataloader(toy.Calls(lambda i: i, rows))
        return [len(list(loader)), loader.prefetch_factor]


@safeloader_step(bind=True)
def count(self, rows: int) -> int:
    return self.dataloader(range(rows)).num_workers
