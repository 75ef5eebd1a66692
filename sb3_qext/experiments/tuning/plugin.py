"""The sweeper of ``experiment=tune``. Like ``sweep.plugins``, it is loaded by every Hydra application."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_qext.experiments.sweep.plugins import CheckedSweeper, LocalLauncher, format_overrides

if TYPE_CHECKING:
    from sb3_qext.experiments.sweep.composition import ConfigComposer


class TuningSweeper(CheckedSweeper):
    """:param options: The fields of `TuningOptions`."""

    def __init__(self, params: dict[str, str], **options: object) -> None:
        super().__init__(params)
        self._options = options

    def _run_sweep(self, directory: Path, composer: ConfigComposer, overrides: list[str]) -> None:
        from sb3_qext.experiments.errors import UsageError
        from sb3_qext.experiments.heavy_imports import import_training_libraries
        from sb3_qext.experiments.tuning.options import TuningOptions
        from sb3_qext.extras import format_install_hint

        options = TuningOptions.from_dict(self._options)
        if find_spec("optuna") is None:
            raise UsageError(format_install_hint("optuna"))
        if isinstance(self.launcher, LocalLauncher):
            self.launcher.n_jobs = options.n_jobs or self.launcher.n_jobs
        import_training_libraries()
        if (scheduler := self._make_scheduler()) is None:
            raise UsageError(
                f"Tuning runs on one machine and needs hydra/launcher=local, got {type(self.launcher).__name__}. "
                "On a cluster, submit the command as one job with several cores. It resumes when it is run again."
            )
        from sb3_qext.experiments.tuning.tuner import run_tuning

        run_tuning(
            directory,
            composer,
            [*format_overrides(self.params), *overrides],
            options,
            scheduler=scheduler,
            launch_jobs=self._launch_jobs,
            arguments=sys.argv[1:],
        )
