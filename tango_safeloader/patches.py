"""Every change that this package makes to another library, and every hook that it runs at a fork.

``CHANGES`` lists them. The code of each is in the module that it names, and goes through ``Patch``
or ``at_fork``. A test fails if a module that is not listed uses either, or gets round them.
"""

import os
import threading
from collections.abc import Callable
from operator import delitem, setitem
from typing import Any, NamedTuple


class Change(NamedTuple):
    module: str
    what: str
    why: str
    when: str
    undone: str


_STEP = "While a SafeLoaderStep runs", "When the last running step ends"
_WORKER = "In our workers only", "Ends with the worker"
_IMPORT = "On import", "Never: it only turns errors into successes"

CHANGES = (
    Change(
        "storage.h5py_patch",
        "The methods of h5py's File, Group, Dataset and AttributeManager that open and read",
        "Unchanged datasets read through storage/",
        "In a safe loader's workers, unless fast_hdf5 is false",
        "Ends with the worker",
    ),
    Change(
        "handles.registration",
        "Reducers in the tables of copyreg, copy and multiprocessing",
        "Those picklers refuse open handles",
        *_IMPORT,
    ),
    Change(
        "handles.families.hdf5_proxies",
        "anndata's IORegistry.get_read",
        "It finds a reader by an element's exact type, so refuses proxies",
        "When anndata is imported",
        "Never: it only turns errors into successes",
    ),
    Change(
        "steps.tango_fixes",
        "Tango's EnvironmentMetadata.__init__",
        "It fails without pkg_resources, and in a repository with no commit or origin",
        *_IMPORT,
    ),
    Change(
        "steps.relocation",
        "Tango's LocalStepCache.__getitem__ and __setitem__",
        "A cached HDF5Dataset must find its files in a copied or moved project",
        "On import",
        "Never: it changes only results that hold an HDF5Dataset",
    ),
    Change(
        "steps.base",
        "A filter on the root logger",
        "Tango prints a dozen frames above an error in a config",
        "When a config is refused under `tango run`",
        "Ends with the process, which is about to exit",
    ),
    Change(
        "steps.resuming",
        "Tango's train._cycle_through_epochs",
        "It resumes by reading every batch that is already done",
        "While safeloader::train runs",
        "When the step, or the rank, ends",
    ),
    Change(
        "steps.mixin",
        "Tango's Step._run_with_work_dir",
        "A step that runs inside another must not take the outer one's seeds",
        *_STEP,
    ),
    Change(
        "loading.step_defaults",
        "torch's DataLoader.multiprocessing_context",
        "A step's plain loaders get our workers, while Pool and executors do not",
        *_STEP,
    ),
    Change(
        "loading.step_defaults",
        "threading.Thread.start",
        "The threads that a step starts get its defaults, and other threads do not",
        *_STEP,
    ),
    Change(
        "loading.worker_fetcher",
        "torch's _DatasetKind.create_fetcher",
        "Each batch is seeded, and may be read at once",
        *_WORKER,
    ),
    Change(
        "workers.process",
        "multiprocessing.spawn.get_preparation_data",
        "It would run the main script again, and fix the program's start method",
        "While one of our processes is spawned",
        "As soon as that process has started",
    ),
    Change(
        "workers.process",
        "The daemon flag of the current process",
        "multiprocessing forbids children to a Pool's process, but ours end with their parent",
        "While a loader's worker is started",
        "As soon as that worker has started",
    ),
    Change(
        "workers.environment",
        "logging's Manager.getLogger, and hooks that run after an import",
        "Log levels and libraries' switches are set when their logger or library first appears",
        *_WORKER,
    ),
    Change(
        "pickling.modules",
        "A finder on sys.meta_path",
        "A project's module is imported from the parent's code, as its file may have been edited",
        "In our workers and ranks",
        "Ends with the process",
    ),
    Change(
        "workers.child",
        "torch's ManagerWatchdog, its collator for tensors, and the first call of manual_seed",
        "They take the fork server for the parent, write to /dev/shm, and format a whole stack",
        *_WORKER,
    ),
    Change(
        "workers.relay",
        "warnings.showwarning, and the handlers of the root logger and of Tango's",
        "The parent shows a worker's warnings and log records",
        *_WORKER,
    ),
)

FORK_HOOKS = {
    "storage.open_files": "The child makes a new lock for the table",
    "storage.mapped_file": "Unshared openings are closed. The child maps and locks files afresh",
    "storage.through_h5py": "The child never closes an inherited dataset, which could write",
    "storage.arenas": "The child allocates from a segment of its own, and makes a new thread lock",
    "handles.slots": "The child opens its own files, and makes new locks",
    "datasets.sources": "Caches are made before the fork, so that the child shares them",
    "storage.threads": "The child makes a new thread pool",
    "loading.seeding": "The child makes a new lock for the global generators",
    "workers.process": "The child makes a new lock for starting processes",
    "workers.forkserver": "The child neither keeps the fork server alive nor ends it",
    "workers.batch_buffer": "A slot whose batch the child can see is never reused",
    "workers.message_socket": "The child closes its sockets, which would hide a peer's death",
}
"""What each module does at a fork, and why. Python cannot remove a hook, so all are for good."""

at_fork = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows never forks.


class Patch:
    """Replaces an attribute, or a dict's entry, with ``replace(the present value)``.

    Where the owner does not define it, the present value is the inherited one, or ``None``.

    It holds from the first ``apply()`` to the matching ``undo()``, or for a ``with`` block. If
    someone has put their own value there meanwhile, that stays. Theirs may go on calling ours, so a
    replacement must be harmless when it is not ``active``.
    """

    def __init__(self, owner: Any, name: Any, replace: Callable[[Any], Any]) -> None:
        self._values = owner if isinstance(owner, dict) else vars(owner)
        self._owner, self._name, self._replace = owner, name, replace
        self._original = self._ours = _ABSENT
        self.active = 0

    def apply(self) -> None:
        with _lock:
            if not self.active:
                self._original = present = self._values.get(self._name, _ABSENT)
                if present is _ABSENT:
                    present = getattr(self._owner, str(self._name), None)
                self._ours = self._replace(present)
                self._set(self._ours)
            self.active += 1

    def undo(self, *_: Any) -> None:
        with _lock:
            self.active -= 1
            if not self.active and self._values.get(self._name, _ABSENT) is self._ours:
                self._set(self._original)

    __enter__, __exit__ = apply, undo

    def _set(self, value: Any) -> None:
        put, remove = (setitem, delitem) if self._owner is self._values else (setattr, delattr)
        if value is _ABSENT:
            remove(self._owner, self._name)
        else:
            put(self._owner, self._name, value)


_ABSENT = object()
_lock = threading.RLock()

# Another thread may hold the lock at a fork, and would never release it in the child.
at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))
