"""A custom return distribution: particles under the energy distance, as in MMD-DQN (Nguyen-Tang et al. 2021)."""

from sb3_qext import DQN, ReturnDistribution


def compute_distance(first, second):
    return (first[:, :, None] - second[:, None, :]).abs().mean(dim=(1, 2))


class Particles(ReturnDistribution):
    n_outputs = 16

    def loss(self, outputs, targets, fractions):
        spread = compute_distance(outputs, outputs) + compute_distance(targets, targets)
        return 2 * compute_distance(outputs, targets) - spread


class ParticleDQN(DQN):
    def make_distribution(self):
        return Particles()
