import threading
from pathlib import Path

SCALE = 1
OFFSET = 0
ROOT = Path("unset")
CONFIG = {"size": 1}
# A generator cannot be pickled.
GUARDED = {"size": 1, "ids": (n for n in [7]), "inner": {"size": 1, "ids": (n for n in [8])}}
LOCK = threading.Lock()
NOT_GIVEN = object()
ANYTHING = None
MODEL = None


def double(value):
    return 2 * value
