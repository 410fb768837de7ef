"""Waits for workers that never give a batch. The argument is the start method."""

import sys
import time

import toy

from tango_safeloader import SafeDataLoader

dataset = toy.Calls(lambda index: time.sleep(600))
list(SafeDataLoader(dataset, num_workers=2, start_method=sys.argv[1]))
