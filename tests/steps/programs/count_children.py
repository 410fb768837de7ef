"""Prints how many processes exist once a step has been made, before it runs."""

import psutil

from tango_safeloader import SafeLoaderStep


class Idle(SafeLoaderStep):
    def run(self): ...


for count in (0, 1):
    Idle(num_workers=count)
    print(count, "workers:", len(psutil.Process().children()))
