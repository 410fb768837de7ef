"""Python imports this in each process that a test starts, ranks and spawned workers too.

It takes what importing torch makes out of the collector's sight. Looking through that, again and
again and at exit, is a third of a short process's time.
"""

import gc
import sys


def freeze_while_torch_is_imported(phase, _):
    if getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False):
        gc.freeze()


gc.callbacks.append(freeze_while_torch_is_imported)
