"""Turns run directories into an HTML page, files for a paper, and a W&B Report."""
