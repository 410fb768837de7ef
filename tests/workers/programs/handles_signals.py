"""A scheduler warns the whole job, twice, in the middle of an epoch."""

import os
import signal
import sys
import time

from tango_safeloader import SafeDataLoader

for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda n, _: print("handled", signal.Signals(n).name, flush=True))

rows = []
for batch in SafeDataLoader(range(20), num_workers=2, start_method=sys.argv[1]):
    rows.append(batch.item())
    if len(rows) in (3, 4):
        os.killpg(0, signal.SIGUSR1 if len(rows) == 3 else signal.SIGTERM)
        time.sleep(0.3)
print("rows", rows)
