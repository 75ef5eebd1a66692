"""The learning rate: its schedule, and the detection of a rate that the user has set on the optimizer."""

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule


def make_learning_rate_schedule(learning_rate: float | Schedule, final_learning_rate: float | None) -> FloatSchedule:
    if callable(learning_rate):
        return FloatSchedule(learning_rate)
    if final_learning_rate is None:
        return FloatSchedule(float(learning_rate))
    return FloatSchedule(LinearSchedule(learning_rate, final_learning_rate, 1.0))


class LearningRateMonitor:
    """Detects a learning rate in the optimizer that the schedule did not write, and would overwrite."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self.record_rates(optimizer)

    def record_rates(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer, self._groups = optimizer, optimizer.param_groups
        self._rates = [group["lr"] for group in self._groups]

    def find_assigned_rate(self, optimizer: th.optim.Optimizer, schedule: Schedule) -> float | None:
        """Return the rate that was written into ``optimizer``, or that it was created with if it is a new one."""
        groups = optimizer.param_groups
        rates = [group["lr"] for group in groups]
        if groups is self._groups and rates == self._rates:
            return None
        if optimizer is self._optimizer:
            # `load_state_dict` replaces the groups. Its rate follows the schedule, as does that of an added group.
            is_assigned = groups is self._groups and len(rates) == len(self._rates)
        else:
            is_assigned = any(rate not in (*self._rates, schedule(1.0)) for rate in rates)
        if is_assigned and len(distinct_rates := set(map(float, rates))) > 1:
            raise ValueError(
                f"The optimizer's parameter groups have the learning rates {sorted(distinct_rates)}, and the agent "
                "has one schedule for all of them. Give them one rate, or set `model.learning_rate`."
            )
        self.record_rates(optimizer)
        return float(rates[0]) if is_assigned else None
