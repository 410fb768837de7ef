"""Tests install this under several names. It notes each import, and acts as its name says."""

import os
import threading

LIMIT = 10
verbose = False

with open(os.environ["IMPORT_LOG"], "a") as log:
    print(__name__, os.getpid(), file=log)

if "thread" in __name__:
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.start()
if "file" in __name__:
    file = open(__file__, "rb", buffering=0)
if "broken" in __name__:
    raise RuntimeError("no licence")


def clip(value):
    return min(value, LIMIT)
