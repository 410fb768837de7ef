"""Finding the split that a step's model is trained on, to compare the step's own split with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tango.integrations.torch import TorchTrainStep
from tango.step import Step, StepIndexer, WithUnresolvedSteps

from tango_safeloader._dataset.held_out import Compared, refuse_other_meanings, refuse_shared_rows
from tango_safeloader._dataset.splitting.overlap import ALLOW
from tango_safeloader._steps.arguments import is_pending, steps_in
from tango_safeloader._steps.hdf5.hdf5_step import HDF5Step
from tango_safeloader._steps.known_results import Results
from tango_safeloader._steps.storing.map_step import MapStep
from tango_safeloader._steps.validation import split_names
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError, explain
from tango_safeloader._util.inputs import flag, located


class _Origin(NamedTuple):
    """Where a split comes from, before any ``safeloader::map``."""

    split: Any
    """A dataset, a reference to one, or ``None`` if the config does not show it."""
    is_mapped: bool

    @property
    def key(self) -> Any:
        """Its name in the step that made it."""
        return getattr(self.split, "key", None)

    def compared(self, step: Step[Any], results: Results, built: Any) -> Compared | None:
        """``built`` is the split itself, if it is at hand. Only ``safeloader::hdf5`` is run."""
        split = self.split if built is None or self.is_mapped else built
        if not all(type(each) is HDF5Step for each in steps_in(split)):
            return None
        try:
            return Compared.of(results.fill_in(split, step), self.is_mapped)
        except (InputError, OSError) as error:
            tell(f'Step "{step.name}" cannot compare its data with training\'s: {explain(error)}')
            return None


def check_held_out(step: Step[Any], results: Results, built: Mapping[str, Any]) -> None:
    """For train, eval and predict. ``built`` is the step's ``dataset_dict``, once it runs."""
    given = _with_split_names(step, results)
    is_training, is_predicting = isinstance(step, TorchTrainStep), "split" in given
    trainer = step if is_training else given.get("model")
    if not isinstance(trainer, TorchTrainStep):
        return
    training = _with_split_names(trainer, results)
    train_split = training.get("train_split")
    ours = _origin(training.get("dataset_dict"), train_split)
    built_for_training = built.get(str(train_split)) if is_training else None
    # Predictions for training rows claim nothing.
    may_overlap = is_predicting or any(map(_allows_overlap, step.recursive_dependencies))
    for name in split_names(given | {"train_split": None}):
        theirs = _origin(given["dataset_dict"], name)
        steps = [list(steps_in(each.split)) for each in (ours, theirs)]
        if steps[0] == steps[1] and HDF5Step in map(type, steps[0]):  # It has compared its splits.
            is_renamed = name not in (ours.key, train_split)
            if ours.key and ours.key == theirs.key and is_renamed and not may_overlap:
                raise InputError(
                    f"the held-out split {name!r} is the training split under another name. "
                    f"Mend its reference. {ALLOW}"
                )
            continue
        trained = ours.compared(step, results, built_for_training)
        if trained and (held_out := theirs.compared(step, results, built.get(name))):
            with located(f"the held-out split {name!r}"):
                refuse_other_meanings(trained, held_out)
            if not may_overlap:
                refuse_shared_rows(trained, held_out)


def _with_split_names(step: Step[Any], results: Results) -> dict[str, Any]:
    """The step's arguments, with the names of splits that other steps have given."""
    arguments = step.kwargs.items()
    return {k: results.fill_in(v, step) if k.endswith("split") else v for k, v in arguments}


def _origin(splits: Any, name: Any, is_mapped: bool = False) -> _Origin:
    """``splits`` is a ``dataset_dict`` as a config gives it."""
    if type(splits) is MapStep:
        return _origin(splits.kwargs["dataset_dict"], name, True)
    if isinstance(splits, Step):
        return _Origin(StepIndexer(splits, name) if isinstance(name, str) else None, is_mapped)
    by_name = splits.kwargs.get("splits") if isinstance(splits, WithUnresolvedSteps) else splits
    split = by_name.get(name) if isinstance(by_name, Mapping) else None
    if isinstance(split, StepIndexer):
        return _origin(split.step, split.key, is_mapped)
    return _Origin(split, is_mapped)


def _allows_overlap(step: Step[Any]) -> bool:
    given = type(step) is HDF5Step and step.kwargs["allow_overlap"]
    return is_pending(given) or flag("allow_overlap", given)
