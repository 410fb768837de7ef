"""One rank's work in ``safeloader::predict``. Rank 0 writes the rows of all."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tango.common.lazy import Lazy
from tango.integrations.torch import Model
from tango.integrations.torch.util import set_seed_all
from torch.utils.data import SequentialSampler

from tango_safeloader._steps.mixin import DEFAULT_SEED
from tango_safeloader._steps.model.borrowing import borrowed_model
from tango_safeloader._steps.model.calling import Inference, InputFilter
from tango_safeloader._steps.model.whole_pass import Part, WholePass, is_stream
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._steps.storing.row_writer import RowWriter, as_rows
from tango_safeloader._steps.waiting import tell
from tango_safeloader._util.errors import InputError
from tango_safeloader._util.inputs import located, refuse_unknown

IN_ORDER = "predict reads every sample once, in the dataset's order"


@dataclass
class Prediction:
    """The step's plain keys, as each rank gets them."""

    step: str
    outputs: Sequence[str] | None
    keep: Sequence[str]
    path: Path
    metadata: str
    """The dataset's classes and statistics, as JSON."""

    def run(self, team: Team, model: Model, dataset: Any, dataloader: Lazy[Any]) -> None:
        set_seed_all(DEFAULT_SEED)
        loader = dataloader.construct(dataset=dataset)
        require_order(loader, team.size)
        whole = WholePass(loader, team, in_order=True)
        with borrowed_model(model, team.device) as model:
            inputs = InputFilter(model, team, self.step, self.keep)
            infer = Inference(model, loader, team, DEFAULT_SEED, inputs)
            batches = whole.run(lambda part: self._rows(part, infer), "Predicting")
            if team.rank:
                next(batches, None)  # It sends them all, and gives none.
                return
            with closing(batches), RowWriter(self.path) as writer:
                keys: list[str] | None = None
                for batch in batches:
                    if batch.keys() != set(keys := list(batch) if keys is None else keys):
                        raise InputError(
                            f"one batch has the keys {keys}, and another {list(batch)}. "
                            "Name in outputs those that all have."
                        )
                    for key, rows in batch.items():
                        writer.write(key, rows)
                if not keys:
                    raise InputError("there is nothing to store: no key, or no sample.")
                writer.attributes["metadata"] = self.metadata
                writer.attributes["skipped"] = np.array(sorted(whole.skipped), "int64")
        if skipped := len(whole.skipped):
            where = 'see the attribute "skipped"'
            tell(f'Step "{self.step}" has no row for {skipped:,} samples: {where}.')

    def _rows(self, part: Part, infer: Inference) -> dict[str, np.ndarray]:
        # What is kept is copied first, as the model may change its inputs in place.
        rows = (
            _picked("keep", self.keep, part.batch, part) if isinstance(part.batch, Mapping) else {}
        )
        if not isinstance(result := infer(part), Mapping):
            raise InputError(f"the model must return a dict; got a {type(result).__name__}.")
        outputs = self.outputs
        if outputs is None:
            outputs = [key for key, value in result.items() if _has_rows(value)]
            refuse_shared_names(outputs, self.keep)
        return rows | _picked("outputs", outputs, result, part)


def _picked(
    option: str, keys: Sequence[str], values: Mapping[str, Any], part: Part
) -> dict[str, np.ndarray]:
    with located(option):
        refuse_unknown(keys, values)
    return {key: as_rows(key, values[key], part.samples) for key in keys}


def require_order(loader: Any, ranks: int) -> None:
    if is_stream(loader):
        if loader.num_workers > 1:
            raise InputError(f"{IN_ORDER}, so an IterableDataset's num_workers must be 0 or 1.")
        if ranks > 1:
            raise InputError(f"{IN_ORDER}, so an IterableDataset's device_count must be 1.")
    elif not isinstance(loader.sampler, SequentialSampler) or loader.drop_last:
        raise InputError(f"{IN_ORDER}, which this {type(loader).__name__} does not.")


def refuse_shared_names(outputs: Sequence[str], keep: Sequence[str]) -> None:
    if shared := [key for key in outputs if key in keep]:
        raise InputError(f"{shared[0]!r} is in both outputs and keep. The file can hold only one.")


def _has_rows(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
