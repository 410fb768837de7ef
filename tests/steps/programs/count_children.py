"""Prints how many processes exist once a step has been made, before it runs."""

import psutil

from tango_safeloader import SafeLoaderStep


class Idle(SafeLoaderStep):
    def run(self): ...


Idle(num_workers=1)  # Forks need no server.
for count in (0, 1):
    Idle(num_workers=count, worker_options={"start_method": "forkserver"})
    print(count, "workers:", len(psutil.Process().children()))
