"""The SB3 algorithms and their policies."""
