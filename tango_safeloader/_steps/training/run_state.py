"""What a checkpoint holds beside the engine's state, and how it is stored."""

import pickle
import random
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch

from tango_safeloader._steps.model.whole_pass import is_indexed

_PICKLED = ("loader_place", "data_changes", "model_changes")
"""These may hold objects of the user's, which ``torch.load`` would refuse."""


@dataclass
class Progress:
    """How far training has got. Steps are counted, so 0 is before the first."""

    steps: int = 0
    epoch_began_at: int = 0
    validated_at: int = 0
    validations: int = 0
    figure: float | None = None
    best_figure: float | None = None
    has_stopped: bool = False
    """Whether a callback has ended the run."""


@dataclass
class RunState:
    """What one rank needs, beside the engine's state, to go on from a checkpoint."""

    progress: Progress
    epoch: int
    batches_taken: int
    loader_place: dict[str, Any] | None
    random_now: dict[str, Any]
    random_before_epoch: dict[str, Any] | None = None
    callback_states: list[dict[str, Any]] = field(default_factory=list)
    data_changes: dict[str, Any] = field(default_factory=dict)
    model_changes: dict[str, Any] = field(default_factory=dict)
    requires_grad: list[bool] = field(default_factory=list)

    def to_stored(self, metric: str) -> dict[str, Any]:
        """Tango's keys, which users' scripts read, with ours as the state of one more callback."""
        progress, own = self.progress, dict(vars(self))
        own["progress"], states = vars(progress).copy(), own.pop("callback_states")
        own |= {key: _as_tensor(own[key]) for key in _PICKLED}
        return {
            "training_steps": progress.steps,
            f"val_{metric}": progress.figure,
            f"best_{metric}": progress.best_figure,
            f"best_{metric}_checkpointed": progress.best_figure,
            "callbacks": [*states, own],
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any], loader: Any) -> "RunState":
        *states, own = stored["callbacks"]
        if "progress" not in own:
            return _from_format_2(stored["training_steps"], own, loader)
        own |= {key: _from_tensor(own[key]) for key in _PICKLED}
        return cls(**own | {"progress": Progress(**own["progress"])}, callback_states=states)


def _from_format_2(steps: int, own: dict[str, Any], loader: Any) -> RunState:
    """Such a run has one batch in a step, and neither validation nor callbacks."""
    epoch, taken, place = 0, steps, None
    if own.get("place") is not None:
        epoch, place = _from_tensor(own["place"])
        taken = place["position"]
    elif is_indexed(loader):  # Format 1 has no place, which follows from the number of steps.
        epoch, taken = divmod(steps, len(loader))
        loader._resume_at(epoch, taken)
        place = loader.state_dict()
    return RunState(Progress(steps, steps - taken), epoch, taken, place, own)


def random_states(device: torch.device) -> dict[str, Any]:
    name, key, *rest = np.random.get_state()
    return {
        "random": random.getstate(),
        "numpy": (name, torch.from_numpy(key.astype("int64")), *rest),  # type: ignore[attr-defined]
        "torch": torch.get_rng_state(),
        **({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}),
    }


def set_random_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["random"])
    name, key, *rest = states["numpy"]
    np.random.set_state((name, np.asarray(key, "uint32"), *rest))  # type: ignore[arg-type]
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)


def _from_tensor(stored: torch.Tensor) -> Any:
    return pickle.loads(stored.numpy(force=True).tobytes())
