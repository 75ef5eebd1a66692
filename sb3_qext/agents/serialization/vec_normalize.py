"""Reads the files of SB3's ``VecNormalize.save``."""

from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_qext.agents.serialization.containers import report_corruption
from sb3_qext.agents.serialization.migrations.pickled_objects import PickleConverter
from sb3_qext.agents.serialization.object_builder import ObjectBuilder
from sb3_qext.agents.serialization.unpickling import read_pickle
from sb3_qext.files import File, open_input


def load_vec_normalize(path: File, venv: VecEnv | None = None, *, trusted: bool = False) -> VecNormalize:
    """Read the file of ``VecNormalize.save``. Unlike ``VecNormalize.load``, this runs no code from it.

    :param venv: The env to wrap. Without one, the result can only normalize.
    :param trusted: Import and call whatever the file names, such as a subclass of ``VecNormalize``.
    """
    builder = ObjectBuilder(trusted=trusted)
    with open_input(path) as file, report_corruption(file, "VecNormalize"):
        normalizer = PickleConverter(builder).convert(read_pickle(file), "vec_normalize")
        builder.raise_if_unavailable("The saved VecNormalize")
        if not isinstance(normalizer, VecNormalize):
            raise TypeError(f"it holds a {type(normalizer).__name__}")
    if venv is not None:
        normalizer.set_venv(venv)
    return normalizer
