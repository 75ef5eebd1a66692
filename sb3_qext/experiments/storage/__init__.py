"""The files of a run directory: their format, their migration and their signatures."""
