"""Rejects an overridden ``make_bootstrap`` that would silently ignore an option or be rebuilt for every update."""

import copy
from typing import Protocol

from sb3_qext.learning.bootstrap import Bootstrap

_OPTION_NAMES = ("double", "munchausen")


class BootstrapFactory(Protocol):
    def make_bootstrap(self) -> Bootstrap: ...


def check_bootstrap(agent: BootstrapFactory) -> None:
    strategy, method_name = agent.make_bootstrap(), type(agent).make_bootstrap.__qualname__
    if strategy != agent.make_bootstrap():
        raise ValueError(f"`{method_name}` must return equal objects for equal settings: use a dataclass.")
    for name in _OPTION_NAMES:
        if getattr(agent, name, False):
            agent_without_option = copy.copy(agent)
            vars(agent_without_option)[name] = False
            if agent_without_option.make_bootstrap() == strategy:
                raise ValueError(
                    f"`{name}=True` has no effect, because `{method_name}` returns the same strategy without it. Wrap "
                    f"`super().make_bootstrap()`, pass `self.{name}` to your strategy, or set `{name}=False`."
                )
