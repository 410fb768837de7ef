"""The data, model and report that the example configs name. Not a part of the public API."""

import h5py
import numpy as np
import torch
from tango.integrations.torch import Model
from tango.step import Step

from tango_safeloader.errors import InputError

_UNLABELLED = -100  # torch's loss skips these rows.


class MakeStripes(Step[str]):
    """Writes noisy 16x16 images of stripes at one of four angles, and returns the file's path."""

    def run(self, rows: int = 4000) -> str:  # type: ignore[override]
        generator = np.random.default_rng(0)
        labels = generator.integers(4, size=rows)
        angle = (labels * np.pi / 4)[:, None, None]
        phase = generator.uniform(0, 2 * np.pi, (rows, 1, 1))
        y, x = np.mgrid[:16, :16]
        images = np.sin(x * np.cos(angle) + y * np.sin(angle) + phase)
        images += generator.normal(0, 1.5, images.shape)
        path = (self.work_dir / "stripes.h5").absolute()
        with h5py.File(path, "w") as file:
            file["images"], file["labels"] = images.astype("float32"), labels
        return str(path)


class Classifier(Model):
    """A small network for inputs ``x`` of any shape, and integer labels ``y``."""

    def __init__(self, classes: int, hidden: int = 128, dropout: float = 0.1) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.LazyLinear(hidden),
            torch.nn.LayerNorm(hidden),
            torch.nn.ReLU(),
            torch.nn.Dropout(dropout),
            torch.nn.Linear(hidden, classes),
        )

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
            key = "y" if isinstance(x, torch.Tensor) else "x"
            raise InputError(f"{key} must name a dataset of numbers, whose rows have one shape.")
        logits = self.layers(x.reshape(len(x), -1).float())
        y = _labels(y, classes=logits.shape[1])
        return {
            "loss": torch.nn.functional.cross_entropy(logits, y),
            "accuracy": (logits.argmax(1) == y).float().mean(),
        }


def _labels(y: torch.Tensor, classes: int) -> torch.Tensor:
    if y.numel() != len(y):
        raise InputError(f"y must have one label in each row; it has {y[0].numel()} numbers.")
    given = y.reshape(-1).cpu().double()
    known = (given == given.round()) & (given >= 0) & (given < classes)
    if len(wrong := given[~known & (given != _UNLABELLED)]):
        raise InputError(
            f"y has the label {wrong[0].item():g}, but with classes={classes} labels must be "
            f"whole numbers from 0 to {classes - 1}."
        )
    return y.reshape(-1).long()


class Report(Step[None]):
    """Prints an evaluation's result, on every run."""

    CACHEABLE = False

    def run(self, metrics: dict[str, float], classes: int) -> None:  # type: ignore[override]
        print(f"Held-out accuracy: {metrics['accuracy']:.1%} (guessing gives {1 / classes:.0%})")
