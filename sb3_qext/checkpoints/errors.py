"""The errors that checkpoints raise."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written or restored. The existing checkpoint files are unchanged."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint file is truncated, or does not match its checksums."""
