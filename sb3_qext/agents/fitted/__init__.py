"""Fitted Q-iteration."""
