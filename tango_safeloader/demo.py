"""The data, models and report that the example configs name. Not a part of the public API."""

import os

import h5py
import numpy as np
import torch
from tango.integrations.torch import Model
from tango.step import Step

from tango_safeloader._util.errors import InputError

_UNLABELLED = -100  # torch's loss skips these rows.


def _stripes(generator: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    labels = generator.integers(4, size=rows)
    angle = (labels * np.pi / 4)[:, None, None]
    phase = generator.uniform(0, 2 * np.pi, (rows, 1, 1))
    y, x = np.mgrid[:16, :16]
    images = np.sin(x * np.cos(angle) + y * np.sin(angle) + phase)
    return images + generator.normal(0, 1.5, images.shape), labels


class MakeStripes(Step[str]):
    """Writes noisy 16x16 images of stripes at one of four angles, and returns the file's path."""

    def run(self, rows: int = 4000) -> str:  # type: ignore[override]
        images, labels = _stripes(np.random.default_rng(0), rows)
        path = (self.work_dir / "stripes.h5").absolute()
        with h5py.File(path, "w") as file:
            file["images"], file["labels"] = images.astype("float32"), labels
        return str(path)


class MakeScans(Step[str]):
    """Writes a file for each of three noisy volumes of each subject, and returns a glob of them."""

    def run(self, subjects: int = 20) -> str:  # type: ignore[override]
        generator = np.random.default_rng(0)
        for subject, visit in np.ndindex(subjects, 3):
            shape = generator.integers(20, 29, 3).tolist()
            waves = generator.normal(0, 0.3, 3) @ np.indices(shape).reshape(3, -1)
            mask = np.sin(waves + generator.uniform(0, 2 * np.pi)).reshape(shape) > 0
            with h5py.File(self.work_dir / f"scan_{subject}_{visit}.h5", "w") as file:
                raw = (mask + generator.normal(-0.5, 1, shape)).astype("float16")
                file.create_dataset("raw", data=raw, chunks=(16, 16, 16), compression="gzip")
                file.create_dataset("label", data=mask.astype("uint8"), compression="gzip")
                file.attrs["subject"] = f"subject {subject}"
        return os.path.join(self.work_dir.absolute(), "scan_*.h5")


class MakeEpisodes(Step[str]):
    """Writes episodes of unequal length, in which a point circles at one of three speeds."""

    def run(self, episodes: int = 120) -> str:  # type: ignore[override]
        generator = np.random.default_rng(0)
        path = (self.work_dir / "episodes.h5").absolute()
        with h5py.File(path, "w") as file:
            for number in range(episodes):
                task, steps = number % 3, generator.integers(30, 80)
                angle = 0.3 * (task + 1) * np.arange(steps) + generator.uniform(0, 2 * np.pi)
                position = np.column_stack([np.cos(angle), np.sin(angle)])
                episode = file.create_group(f"data/demo_{number}")
                episode["obs/position"] = position + generator.normal(0, 0.5, position.shape)
                episode.attrs["task"] = task
        return str(path)


class MakeTokens(Step[str]):
    """Writes texts of unequal length on three topics, two of them rare, as tokens with offsets."""

    def run(self, texts: int = 2000) -> str:  # type: ignore[override]
        generator = np.random.default_rng(0)
        topics = generator.choice(3, texts, p=[0.85, 0.1, 0.05])
        lengths = generator.integers(10, 80, texts)
        # Each topic has ten words of its own, which make up a quarter of its texts.
        own = 10 * topics.repeat(lengths) + generator.integers(1, 11, lengths.sum())
        tokens = np.where(
            generator.random(len(own)) < 0.25, own, generator.integers(1, 100, len(own))
        )
        path = (self.work_dir / "texts.h5").absolute()
        with h5py.File(path, "w") as file:
            file["tokens"], file["starts"] = tokens.astype("uint16"), np.append(0, lengths.cumsum())
            file["topic"] = topics
        return str(path)


class MakeYears(Step[str]):
    """Writes a file for each year of a heat wave that travels east, packed as netCDF packs it."""

    def run(self, years: int = 4) -> str:  # type: ignore[override]
        generator = np.random.default_rng(0)
        height = generator.uniform(0, 2000, (4, 8)).astype("float32")
        for year in range(years):
            days = 365 * year + np.arange(365)[:, None, None]
            heat = 285 - height / 200 + 8 * np.sin(0.7 * days - np.arange(8))
            heat += generator.normal(0, 1, heat.shape)
            with h5py.File(self.work_dir / f"heat_{2001 + year}.h5", "w") as file:
                file["t2m"], file["orography"] = np.int16(100 * (heat - 280)), height
                file["t2m"].attrs.update(scale_factor=0.01, add_offset=280.0)
        return os.path.join(self.work_dir.absolute(), "heat_*.h5")


class MakeStudy(Step[dict[str, str]]):
    """Writes each subject's recordings, some of them spoilt, and a table of their diagnoses."""

    def run(self, subjects: int = 60) -> dict[str, str]:  # type: ignore[override]
        generator = np.random.default_rng(0)
        is_ill, subject = np.arange(subjects) % 4 == 0, np.arange(subjects).repeat(20)
        signal = generator.normal(50, 5, (len(subject), 16)) + 8 * is_ill[subject, None]
        quality = generator.random(len(subject))
        signal[quality < 0.1] = np.nan
        folder = self.work_dir.absolute()
        with h5py.File(folder / "study.h5", "w") as file:
            file["signal"], file["subject"], file["quality"] = signal, subject, quality
        lines = [f"{n:03},{'ill' if ill else 'well'}\n" for n, ill in enumerate(is_ill)]
        (folder / "diagnoses.csv").write_text("".join(["id,diagnosis\n", *lines]))
        return {"recordings": str(folder / "study.h5"), "table": str(folder / "diagnoses.csv")}


class Forecaster(Model):
    """A linear map from the ``past`` days and the ``land`` to the ``future`` one."""

    def __init__(self, days: int, cells: int) -> None:
        super().__init__()
        self.linear = torch.nn.Linear((days + 1) * cells, cells)

    def forward(
        self, past: torch.Tensor, land: torch.Tensor, future: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        guess = self.linear(torch.cat([past.flatten(1), land.flatten(1)], 1))
        no_change = (past[:, -1] - future).square().mean()
        return {"loss": (guess - future.flatten(1)).square().mean(), "no_change": no_change}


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
        return _metrics(logits, _labels(y, classes=logits.shape[1])) | {"logits": logits}


class Segmenter(Model):
    """One convolution that labels each voxel of ``image``."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.convolution = torch.nn.Conv3d(1, classes, kernel_size=3, padding=1)

    def forward(self, image: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        return _metrics(self.convolution(image[:, None]), mask.long())


class BagOfTokens(Model):
    """Classifies a text by the mean of its tokens' embeddings. Token 0 is padding."""

    def __init__(self, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(vocabulary, classes, padding_idx=0)
        torch.nn.init.zeros_(self.embedding.weight)

    def forward(
        self, tokens: torch.Tensor, tokens_length: torch.Tensor, y: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return _metrics(self.embedding(tokens).sum(1) / tokens_length[:, None], y)


def _metrics(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "loss": torch.nn.functional.cross_entropy(logits, labels),
        "accuracy": (logits.argmax(1) == labels).float().mean(),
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


class ReportForecast(Step[None]):
    """Prints a forecast's error beside that of expecting no change."""

    CACHEABLE = False

    def run(self, metrics: dict[str, float]) -> None:  # type: ignore[override]
        print(f"Held-out error: {metrics['loss']:.3f} (no change gives {metrics['no_change']:.3f})")


class ReportFolds(Step[None]):
    """Prints the accuracy of each fold, and their mean."""

    CACHEABLE = False

    def run(self, folds: list[dict[str, float]]) -> None:  # type: ignore[override]
        each = [metrics["accuracy"] for metrics in folds]
        print(f"Held-out accuracy: {np.mean(each):.1%} ({', '.join(f'{a:.0%}' for a in each)})")


def write_study(path: str) -> None:
    """The tutorial's file: forty subjects' images of stripes, a tenth of which are only noise."""
    generator = np.random.default_rng(0)
    images, labels = _stripes(generator, 4000)
    quality = generator.random(len(labels))
    images[quality < 0.1] = generator.normal(0, 1.5, images[quality < 0.1].shape)
    with h5py.File(path, "x") as file:
        file["images"] = (128 + 20 * images).clip(0, 255).astype("uint8")
        file["direction"] = np.array([b"vertical", b"rising", b"horizontal", b"falling"])[labels]
        file["subject"], file["quality"] = np.arange(len(labels)) // 100, quality


if __name__ == "__main__":
    if os.path.exists("study.h5"):
        raise SystemExit("study.h5 is there already.")
    write_study("study.h5")
