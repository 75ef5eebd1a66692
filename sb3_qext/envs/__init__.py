"""Environments, and adapters from a user's env to the VecEnv that an agent trains on."""
