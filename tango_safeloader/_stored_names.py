"""Every name of ours that a stored pickle or a step id can hold, and where it lives now.

A pickle finds a class or function by its module and name, and Tango hashes both into step ids. So
each object here keeps the module name that it was released with, and a stand-in module of that
name leads to it. This is the only code that is kept for the past: never remove an entry.
"""

import importlib
import sys
from types import ModuleType

STORED_NAMES = {
    # The stored module: the present module, and the names in it.
    "": ("_dataset.dataset", "HDF5Dataset"),
    "transforms": ("_dataset.transforms", "InTurn"),
    "errors": (
        "_util.errors",
        "InputError MissingFileError OpenForWriting Problem ReadOnlyError SafeLoaderError "
        "SampleError UnpicklableError WorkerError",
    ),
    "storage.errors": ("_util.file_errors", "HandleError Refusal SafeLoaderWarning"),
    "handles": ("_handles.proxy", "rebuild"),
    "handles.custom": ("_handles.custom", "lazy register_handle"),
    "pickling.arrays": ("_pickling.views", "array_in storage_in"),
    "pickling.checker": ("_pickling.check.checker", "Handle Report check"),
    "pickling.portable": ("_pickling.portable", "portable _main_class _fill_main_class"),
    "pickling.reducers": ("_pickling.reducers", "new_instance set_state"),
    "pickling.tensors": ("_pickling.tensors", "typed_storage"),
    "workers.context": ("_workers.start.context", "SafeContext get_context"),
    "loading.collate": ("_loader.collate", "PadCollator SafeCollator"),
    "loading.field_samplers": ("_loader.samplers.by_field", "BalancedSampler BucketBatchSampler"),
    "loading.loader": ("_loader.loader", "SafeDataLoader"),
    "loading.samplers": ("_loader.samplers.ordered", "BlockShuffleSampler Shard Shuffle"),
    "loading.step_defaults": ("_loader.step_defaults", "StepDefaults"),
    "steps.arguments": ("_steps.arguments", "StepLoader"),
    "steps.mixin": ("_steps.mixin", "SafeLoaderStep safeloader_step"),
    # A run's stored config names its steps so, and Tango takes no name with a leading underscore.
    "steps.hdf5_step": ("_steps.hdf5.hdf5_step", "HDF5Step"),
    "steps.predict": ("_steps.model.predict", "FileFormat PredictStep"),
    "steps.torch_steps": ("_steps.torch_steps", "SafeEvalStep SafeTrainStep"),
    "steps.map": ("_steps.storing.map_step", "MappedFormat MapStep"),
    "mapped": ("_steps.storing.mapped_dataset", "MappedDataset"),
}


def install() -> None:
    """Give each object its stored name, and make that name importable."""
    for stored, (present, names) in STORED_NAMES.items():
        home = importlib.import_module(f"tango_safeloader.{present}")
        stand_in = _stand_in(f"tango_safeloader.{stored}".rstrip("."))
        vars(stand_in).setdefault("__file__", home.__file__)  # Where inspect looks for the source.
        for name in names.split():
            obj = vars(stand_in)[name] = getattr(home, name)
            first_line = vars(obj).get("__firstlineno__")
            obj.__module__ = stand_in.__name__
            if first_line:  # Python drops it with the module, and inspect needs it for the source.
                obj.__firstlineno__ = first_line


def _stand_in(name: str) -> ModuleType:
    if name not in sys.modules:
        package, _, last = name.rpartition(".")
        sys.modules[name] = vars(_stand_in(package))[last] = ModuleType(name)
    return sys.modules[name]
