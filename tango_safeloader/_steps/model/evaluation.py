"""One rank's work in ``safeloader::eval``, and the table of its figures."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tango.common.lazy import Lazy
from tango.integrations.torch import EvalCallback, Model
from tango.integrations.torch.util import set_seed_all

from tango_safeloader._steps.model.borrowing import borrowed_model
from tango_safeloader._steps.model.calling import Inference, InputFilter
from tango_safeloader._steps.model.figures import Figures, Measured, shown
from tango_safeloader._steps.model.metrics import MetricSpec, keys_read_by
from tango_safeloader._steps.model.whole_pass import Part, WholePass
from tango_safeloader._steps.ranks.team import Team
from tango_safeloader._steps.waiting import tell


@dataclass
class Evaluation:
    """The step's plain keys, as each rank gets them."""

    step: str
    split: str
    seed: int
    limit: int | None
    log_every: int
    names: Sequence[str]
    specs: dict[str, MetricSpec]
    aggregates: bool

    def run(
        self,
        team: Team,
        model: Model,
        dataset: Any,
        dataloader: Lazy[Any],
        callbacks: Sequence[Lazy[EvalCallback]],
        for_callbacks: dict[str, Any],
    ) -> dict[str, Any] | None:
        set_seed_all(self.seed)
        with borrowed_model(model, team.device) as model:
            loader = dataloader.construct(dataset=dataset)
            given = {**for_callbacks, "model": model, "dataloader": loader}
            return self._measure(team, model, loader, [c.construct(**given) for c in callbacks])

    def _measure(
        self, team: Team, model: Model, loader: Any, callbacks: list[EvalCallback]
    ) -> dict[str, Any] | None:
        optional = ["loss"] if self.specs and self.names == ("loss",) else []
        figures = Figures(self.names, self.specs, self.aggregates, optional)
        used = keys_read_by(self.specs)
        infer = Inference(model, loader, team, self.seed, InputFilter(model, team, self.step, used))
        steps = itertools.count()

        def measure(part: Part) -> Measured:
            step = next(steps)
            for callback in callbacks:
                callback.pre_batch(step, part.batch)
            outputs = infer(part)
            for callback in callbacks:
                callback.post_batch(step, outputs)
            return figures.measure(part, outputs)

        for callback in callbacks:
            callback.pre_eval_loop()
        whole = WholePass(loader, team, self.limit)
        for number, measured in enumerate(whole.run(measure, "Evaluating")):
            figures.add(measured)
            if number % self.log_every == 0:
                whole.bar.set_postfix(figures.so_far, refresh=False)
        if team.rank:
            return None
        result = figures.result(self.split)
        for callback in callbacks:
            callback.post_eval_loop(result)
        return result


def show_table(step: str, split: str, figures: Mapping[str, Any]) -> None:
    width = max((len(str(name)) for name in figures), default=0)
    tell(f'Step "{step}", on the split {split!r}:')
    for name, value in figures.items():
        tell(f"  {name!s:<{width}}  {shown(value)}")
