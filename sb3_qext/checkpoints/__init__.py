"""Checkpoints from which a run resumes with the same results as an uninterrupted one."""
