"""A job's settings."""
