"""Rules for arguments, with errors that name the expected value."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import NamedTuple


class Rule(NamedTuple):
    expected: str
    accepts: Callable[[object], bool]

    def check(self, name: str, value: object) -> None:
        if not self.accepts(value):
            raise ValueError(f"`{name}` must be {self.expected}, not {value!r}.")

    def __or__(self, other: Rule) -> Rule:
        return Rule(f"{self.expected} or {other.expected}", lambda value: self.accepts(value) or other.accepts(value))


def make_choice_rule(*choices: object) -> Rule:
    # Comparing types too, since 1 == True.
    return Rule(
        " or ".join(map(repr, choices)),
        lambda value: any(isinstance(value, type(choice)) and value == choice for choice in choices),
    )


def make_integer_rule(minimum: int) -> Rule:
    return Rule(
        f"an integer of at least {minimum}",
        lambda value: isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum,
    )


def make_number_rule(expected: str, accepts: Callable[[float], bool]) -> Rule:
    return Rule(
        expected,
        lambda value: (
            isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) and accepts(float(value))
        ),
    )


NONE = make_choice_rule(None)
FLAG = make_choice_rule(True, False)
COUNT = make_integer_rule(1)
FINITE = make_number_rule("a finite number", lambda _: True)
POSITIVE = make_number_rule("a positive number", lambda value: value > 0)
NON_NEGATIVE = make_number_rule("a number of at least 0", lambda value: value >= 0)
FRACTION = make_number_rule("a number from 0 to 1", lambda value: 0 <= value <= 1)
