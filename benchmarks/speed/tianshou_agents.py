"""Tianshou's Double DQN and Rainbow on CartPole, driven by its collector without the trainer's overhead."""

from measurement import WorkloadFunction

STEPS_PER_UPDATE, BATCH_SIZE, ATOM_COUNT = 4, 32, 51


def prepare_training(rainbow: bool) -> WorkloadFunction:
    import gymnasium as gym
    from tianshou.algorithm import DQN, RainbowDQN
    from tianshou.algorithm.modelfree.c51 import C51Policy
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.discrete import NoisyLinear
    from tianshou.utils.torch_utils import policy_within_training_step

    env = DummyVectorEnv([lambda: gym.make("CartPole-v1")])
    shapes, actions = {"state_shape": 4, "action_shape": 2}, {"action_space": env.action_space[0]}
    shared = {"optim": AdamOptimizerFactory(lr=1e-4), "target_update_freq": 2500}
    if rainbow:
        stream = {"hidden_sizes": [64], "linear_layer": NoisyLinear}
        head = {"softmax": True, "num_atoms": ATOM_COUNT, "dueling_param": (stream, stream)}
        network = Net(**shapes, hidden_sizes=[64], linear_layer=NoisyLinear, **head)
        policy = C51Policy(network, **actions, num_atoms=ATOM_COUNT, v_min=0, v_max=150)
        agent = RainbowDQN(policy=policy, n_step_return_horizon=3, **shared)
        buffer = PrioritizedVectorReplayBuffer(1_000_000, 1, alpha=0.6, beta=0.4)
    else:
        policy = DiscreteQLearningPolicy(model=Net(**shapes, hidden_sizes=[64, 64]), **actions, eps_training=0.05)
        agent = DQN(policy=policy, is_double=True, huber_loss_delta=1.0, **shared)
        buffer = VectorReplayBuffer(1_000_000, 1)
    collector = Collector(agent, env, buffer, exploration_noise=True)
    collector.reset()

    def count_updates() -> int:
        return int(max((state["step"] for state in agent.optim._optim.state.values()), default=0))

    def run_workload(n_steps: int) -> int:
        initial_count = count_updates()
        with policy_within_training_step(policy):
            for _ in range(n_steps // STEPS_PER_UPDATE):
                collector.collect(n_step=STEPS_PER_UPDATE)
                agent.update(buffer, BATCH_SIZE)
        return count_updates() - initial_count

    run_workload(256)
    return run_workload
