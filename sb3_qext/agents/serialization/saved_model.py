"""The contents of a model's zip, in the current format's terms, whichever program wrote it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sb3_qext.agents.serialization.encoder import Json
from sb3_qext.agents.serialization.object_builder import ObjectBuilder

BASE_CLASS_NAMES = {
    "discrete": "DQN",
    "continuous": "ContinuousDQN",
    "tabular": "TabularQLearning",
    "fitted": "FittedQIteration",
}
"""The class that opens the zips of each family, as do its subclasses."""

# The entries that are not attributes of the model.
BOOTSTRAP_CLASS = "bootstrap_class"
"""The name of the user's class that defines ``make_bootstrap``."""
COMPONENT_STATE = "component_state"
"""``state_dict()`` without the attributes, the parameters and the extra state."""
EXTRA_STATE = "extra_state"
"""The result of a subclass's own ``get_extra_state``."""
VEC_NORMALIZE = "vec_normalize"

type EntryReader = Callable[[ObjectBuilder], tuple[Any, object]]
"""Returns an entry's value, and what `save` writes in its place if the builder could not build it."""


@dataclass
class SavedModel:
    """Entries are read on demand, so that one that the caller replaces is never opened."""

    family: str
    class_name: str | None
    """The qualified name of the class that saved it, if that is recorded."""
    encoded_entries: Mapping[str, Json]
    """As they are in the file. Numbers, strings, booleans and None are their own encoding."""
    entry_readers: dict[str, EntryReader]
    """By the name of the setting or attribute."""
    is_from_sb3: bool = False
    fixed_settings: Mapping[str, object] = field(default_factory=dict)
    """The settings that the network of an SB3 zip implies. The class that loads it must not contradict them."""
    lacks_vec_normalize: bool = False
    """The model was trained under ``VecNormalize``, and the format did not store the statistics."""

    @property
    def base_class_name(self) -> str:
        return BASE_CLASS_NAMES[self.family]
