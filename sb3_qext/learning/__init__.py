"""The shared update, and the targets and losses that are passed into it."""
