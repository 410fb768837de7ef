import sys

import connected

from tango_safeloader import SafeDataLoader

dataset = connected.DATASETS[sys.argv[1]]()
assert dataset[1] == 2
print("rows", [batch.item() for batch in SafeDataLoader(dataset, num_workers=2)], dataset[9])
