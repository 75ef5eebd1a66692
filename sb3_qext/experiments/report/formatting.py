"""Text helpers for the page, the exported files and the W&B Report."""

import re
from collections.abc import Iterable, Sequence


def make_slug(text: str) -> str:
    return re.sub("[^A-Za-z0-9]+", "-", text)[:60].strip("-")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_count_range(counts: Sequence[int]) -> str:
    return str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def format_seed_counts(counts: Sequence[int]) -> str:
    return f"{format_count_range(counts)} seed{'' if max(counts) == 1 else 's'}"


def join_phrases(phrases: Iterable[str]) -> str:
    """Join as in "a, b and c"."""
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last


def replace_unprintable(text: str) -> str:
    """Replace line breaks and control characters, which XML and TeX reject, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
