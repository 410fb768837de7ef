"""A run's checkpoints on disk, laid out as Tango's are. A kill at any moment leaves a whole one."""

import os
import shutil
from pathlib import Path
from typing import Any

from tango.integrations.torch import TrainingEngine

from tango_safeloader._steps.ranks.team import Team


class Checkpoints:
    """Two links lead to their folders: the latest, to go on from, and the best, to return."""

    def __init__(self, team: Team, engine: TrainingEngine) -> None:
        self._team, self._engine, self._config = team, engine, engine.train_config

    def latest(self) -> Path | None:
        """As rank 0 sees it, since another machine may see the link late."""
        link = self._config.state_path
        name = self._team.from_first(link.resolve().name if link.exists() else None)
        return None if name is None else link.with_name(name)

    def save(self, step: int, state: dict[str, Any], is_best: bool, is_latest: bool = True) -> None:
        config, team = self._config, self._team
        folder = config.state_path_for_step(step)
        while folder.name in self._linked():
            folder = folder.with_name(f"{folder.name}_again")
        folder = folder.with_name(team.from_first(folder.name))
        self._engine.save_checkpoint(folder, state)
        team.wait_for_all()
        if not team.rank:
            if is_best:
                _point(config.best_state_path, folder)
            if is_latest:
                _point(config.state_path, folder)
            if config.remove_stale_checkpoints:
                for each in list(config.work_dir.glob("checkpoint_state_step*")):
                    if each.name not in self._linked():
                        shutil.rmtree(each) if each.is_dir() else each.unlink()
        team.wait_for_all()

    def write_best_weights(self) -> None:
        if not self._team.rank:
            best, path = self._config.best_state_path, self._config.final_weights_path
            path.unlink(missing_ok=True)
            self._engine.save_complete_weights_from_checkpoint(best, path)

    def _linked(self) -> set[str]:
        links = self._config.state_path, self._config.best_state_path
        return {link.resolve().name for link in links}


def _point(link: Path, folder: Path) -> None:
    new = link.with_suffix(".new")
    new.unlink(missing_ok=True)
    new.symlink_to(folder.name)
    os.replace(new, link)
