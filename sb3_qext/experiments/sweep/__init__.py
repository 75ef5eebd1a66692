"""Validation and scheduling of the jobs of a sweep."""
