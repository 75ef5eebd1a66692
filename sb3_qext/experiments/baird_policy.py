"""The Q-function of Baird's counterexample, for ``recipe=baird``."""

import torch as th

from sb3_qext.agents.core.policies import QPolicy
from sb3_qext.envs.counterexamples import Baird
from sb3_qext.networks.q_network import QNetwork


class BairdPolicy(QPolicy):
    """Linear in the features with ``net_arch=[]``. The last action has Baird's initial weights, the others 0."""

    def make_q_net(self) -> QNetwork:
        network = super().make_q_net()
        (layer,) = network.get_output_layers()
        with th.no_grad():
            layer.weight.zero_()[Baird.LOWER_STATE] = th.tensor(Baird.INITIAL_WEIGHTS)
            layer.bias.zero_().requires_grad_(False)
        return network
