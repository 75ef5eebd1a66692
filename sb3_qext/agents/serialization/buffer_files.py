"""The files of ``save_replay_buffer``."""

from collections.abc import Iterable

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_qext.agents.serialization.containers import is_tar, read_tree, report_corruption, write_tree
from sb3_qext.agents.serialization.migrations.pickle_files import read_pickled_buffer
from sb3_qext.agents.serialization.object_builder import ObjectBuilder
from sb3_qext.files import File, open_input, open_output

FORMAT_VERSION = 3
_KIND = "replay buffer"
# The suffix that SB3 and its CheckpointCallback use.
_SUFFIX = ".pkl"


def write_replay_buffer(path: File, buffer: ReplayBuffer) -> None:
    with open_output(path, _SUFFIX) as file:
        write_tree(file, _KIND, FORMAT_VERSION, {"replay_buffer": buffer}, checksums=False)


def read_replay_buffer(path: File, *, trusted: bool = False, classes: Iterable[type] = ()) -> ReplayBuffer:
    """Read a buffer that any version of sb3_qext or SB3 saved.

    :param classes: Classes that the file may use without ``trusted``.
    """
    builder = ObjectBuilder(trusted=trusted, classes=classes)
    with open_input(path, _SUFFIX) as file, report_corruption(file, _KIND):
        if is_tar(file):
            buffer = read_tree(file, _KIND, FORMAT_VERSION, builder)["replay_buffer"]
        else:
            buffer = read_pickled_buffer(file, builder)
            builder.raise_if_unavailable(f"The saved {_KIND}")
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"it holds a {type(buffer).__name__}")
        if not 0 <= buffer.pos <= buffer.buffer_size:
            raise ValueError(f"its position {buffer.pos} is outside its {buffer.buffer_size} rows")
    return buffer
