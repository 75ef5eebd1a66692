"""Networks that map observations to action values."""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as sb3
from torch import nn

from sb3_qext.backends.module_access import call_module, declare_submodule, is_hooked
from sb3_qext.choices import Choices
from sb3_qext.files import AtomicSaveMixin
from sb3_qext.networks.action_values import ActionTable, ActionValues, OutputDistribution, QTable
from sb3_qext.networks.config import NetworkConfig
from sb3_qext.networks.extractors import supports_channels_last
from sb3_qext.networks.heads import DuelingHead, FractionEmbedding
from sb3_qext.networks.layers import MLP, NoisyLinear, build_mlp, sample_noise
from sb3_qext.networks.layouts import BranchingLayout, EnumeratedLayout
from sb3_qext.networks.normalizer import RewardScale, make_normalizer
from sb3_qext.randomness import Randomness


class ValueNetwork(AtomicSaveMixin, BasePolicy):
    """The base of all networks: input normalization, the features extractor, and the interface of the update.

    :param options: Override fields of ``config``. SB3's ``save`` and ``load`` pass the config this way, as plain data.
    """

    features_extractor: BaseFeaturesExtractor = declare_submodule()
    distribution: OutputDistribution = declare_submodule()
    q_net = declare_submodule()

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        normalize_images: bool,
        *,
        distribution: OutputDistribution,
        config: NetworkConfig | None = None,
        **options: Any,
    ) -> None:
        config = replace(config or NetworkConfig(), **options)
        standardizes_images = config.normalize_observations == "all"
        BasePolicy.__init__(
            self,
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images and not standardizes_images,
        )
        self.features_dim = features_dim
        self.net_arch = list(net_arch)
        self.activation_fn = activation_fn
        self.distribution = distribution
        self.config = config
        self.normalizer = (
            make_normalizer(observation_space, standardizes_images) if config.normalize_observations else None
        )
        # The attribute's name is a key of the saved weights.
        self.reward_unit = RewardScale() if config.normalize_rewards and distribution.has_unit else None
        self.accepts_channels_last = supports_channels_last(features_extractor) and is_image_space(observation_space)
        self._has_vector_input = isinstance(observation_space, spaces.Box) and len(observation_space.shape) == 1
        self._build_head()
        self._noise_sizes = self._get_noise_sizes()

    def _build_head(self) -> None:
        """Build the layers after the features extractor, in the order in which the forward pass uses them."""
        raise NotImplementedError

    def compute_action_values(
        self, obs: PyTorchObs, randomness: Randomness | None = None, masks: th.Tensor | None = None
    ) -> ActionValues:
        """Implement `ActionValueFunction`. The values are divided by the reward scale."""
        raise NotImplementedError

    def unscale_values(self, values: th.Tensor) -> th.Tensor:
        """Convert the network's values to the units of the env's rewards."""
        return values if self.reward_unit is None else values * self.reward_unit.size

    @th.no_grad()
    def set_reward_scale(self, scale: float) -> None:
        """Rescale the output layers so that the unscaled values stay equal (van Hasselt et al. 2016, with no shift)."""
        assert self.reward_unit is not None
        if self.reward_unit.is_set:
            self._multiply_outputs(self.reward_unit.size.item() / scale)
        self.reward_unit.size.fill_(scale)
        self.reward_unit.is_set.fill_(True)

    def _multiply_outputs(self, factor: float) -> None:
        for layer in self.get_output_layers():
            for parameter in layer.parameters():
                parameter.mul_(factor)

    def get_output_layers(self) -> list[nn.Linear]:
        """Return the last layer, or the last layers of the value stream and the advantage stream."""
        head = self.q_net
        return [head.value[-1], head.advantage[-1]] if isinstance(head, DuelingHead) else [head[-1]]

    def has_frozen_outputs(self) -> bool:
        """Whether an output layer has a parameter with ``requires_grad=False``, which a refit must not overwrite."""
        return not all(
            parameter.requires_grad for layer in self.get_output_layers() for parameter in layer.parameters()
        )

    def load_from_vector(self, vector: np.ndarray) -> None:
        self.check_parameter_vector_support()
        super().load_from_vector(vector)

    def check_parameter_vector_support(self) -> None:
        """Raise `ValueError` if the Q-values depend on fitted statistics, which `parameters_to_vector` omits."""
        statistics = {
            "observation statistics": self.normalizer is not None,
            "reward scale": self.reward_unit is not None,
            "categorical support": self.distribution.bounded,
        }
        if omitted := [name for name, is_used in statistics.items() if is_used]:
            raise ValueError(
                f"`load_from_vector` cannot restore this network: the vector omits its {' and '.join(omitted)}. Copy "
                "a model with `model.set_parameters(source.get_parameters())`. To replace only the weights, call "
                "`torch.nn.utils.vector_to_parameters`."
            )

    def _get_noise_sizes(self) -> list[int]:
        extractor_modules = set(self.features_extractor.modules())
        return [
            size
            for layer in self.modules()
            if isinstance(layer, NoisyLinear) and layer not in extractor_modules
            for size in (layer.in_features, layer.out_features)
        ]

    def _build_mlp(self, sizes: list[int], *, activate_last: bool = False) -> MLP:
        return build_mlp(sizes, self.activation_fn, self.config, activate_last=activate_last)

    def _compute_features(self, obs: PyTorchObs) -> th.Tensor:
        # The config is tested first, since looking up a submodule is slower.
        if self.config.normalize_observations and self.normalizer is not None:
            obs = self.normalizer(obs)
        extractor = self.features_extractor
        if type(extractor) is FlattenExtractor and self._has_vector_input and not is_hooked(extractor):
            vectors = cast("th.Tensor", obs)
            if vectors.ndim == 2:
                return vectors.float()
        return call_module(extractor, preprocess_obs(obs, self.observation_space, self.normalize_images))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("features_extractor", "features_dim", "net_arch", "activation_fn", "distribution")
        arguments = {name: getattr(self, name) for name in names}
        return BasePolicy._get_constructor_parameters(self) | arguments | asdict(self.config)


class QNetwork(ValueNetwork, sb3.QNetwork):
    """Values for every action of a discrete space. By default its weights are named and initialized as in SB3."""

    def _build_head(self) -> None:
        choices = Choices(self.action_space)
        layout_class = BranchingLayout if choices.should_branch(self.config.branching) else EnumeratedLayout
        self.layout = None if len(choices.sizes) == 1 else layout_class(choices)
        sizes = [self.features_dim, *self.net_arch]
        n_outputs = self.distribution.n_outputs
        if self.distribution.implicit:
            # A few raw features are too narrow for the embedding of τ, which then follows the first hidden layer.
            trunk_length = 2 if self.net_arch and self.features_dim < self.net_arch[0] else 1
            self.trunk = self._build_mlp(sizes[:trunk_length], activate_last=True)
            sizes, n_outputs = sizes[trunk_length - 1 :], 1
            self.embedding = FractionEmbedding(sizes[0])
        n_actions = choices.width if self.layout is None else self.layout.n_actions
        if self.config.dueling:
            # Each stream has its own copy of the last hidden layer.
            shared_sizes, stream_sizes = sizes[:-1], sizes[-2:]
            self.q_net = DuelingHead(
                self._build_mlp(shared_sizes, activate_last=True),
                self._build_mlp([*stream_sizes, n_outputs]),
                self._build_mlp([*stream_sizes, n_actions * n_outputs]),
            )
        else:
            self.q_net = self._build_mlp([*sizes, n_actions * n_outputs])

    def compute_action_values(
        self, obs: PyTorchObs, randomness: Randomness | None = None, masks: th.Tensor | None = None
    ) -> ActionTable:
        table = self._compute_hooked_table(obs, randomness) if is_hooked(self) else self._compute_table(obs, randomness)
        if masks is not None:
            table.apply_masks(masks)
        return table

    def _compute_hooked_table(self, obs: PyTorchObs, randomness: Randomness | None) -> ActionTable:
        """Call the module, so that its hooks receive the Q-values as they do in SB3."""
        tables: list[ActionTable] = []
        q_values = self(obs, randomness=randomness, tables=tables)
        (table,) = tables
        if type(table) is QTable:
            return QTable(q_values if self.reward_unit is None else q_values / self.reward_unit.size, self.distribution)
        if not q_values.allclose(self.unscale_values(table.compute_unmasked_values()), rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                "A forward hook changed the Q-values of a network whose outputs are distributions or have several "
                "action dimensions, so the change cannot be applied to them. Register it on one of the layers."
            )
        return table

    def _compute_table(self, obs: PyTorchObs, randomness: Randomness | None) -> ActionTable:
        features = self._compute_features(obs)
        noise = sample_noise(self._noise_sizes, randomness)
        distribution, layout = self.distribution, self.layout
        if distribution.scalar and layout is None:
            return QTable(call_module(self.q_net, features, noise), distribution)
        batch_size = features.shape[0]
        fractions = distribution.fractions(batch_size, randomness)
        if distribution.implicit:
            outputs = self.q_net(self.embedding(self.trunk(features, noise), fractions), noise).transpose(1, 2)
        else:
            outputs = call_module(self.q_net, features, noise).view(batch_size, -1, distribution.n_outputs)
        return (ActionTable if layout is None else layout.make_table)(outputs, distribution, fractions)

    def forward(
        self, obs: PyTorchObs, *, randomness: Randomness | None = None, tables: list[ActionTable] | None = None
    ) -> th.Tensor:
        """Return the expected returns ``[batch, actions]``, by default without noise.

        :param tables: A list to which the full outputs are appended.
        """
        table = self._compute_table(obs, randomness)
        if tables is not None:
            tables.append(table)
        return self.unscale_values(table.compute_unmasked_values())

    def value_and_advantages(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        """Split the result of `forward` into a value ``[batch]`` and centered advantages ``[batch, actions]``.

        These are the outputs of the two streams. A categorical head combines its streams as logits, so for it the
        expected returns are split in the same way.
        """
        q_values = self(obs)
        value = q_values.mean(dim=1)
        return value, q_values - value[:, None]


class QNetworkAdapter(nn.Module):
    """Adapts the Q-network of a user's ``DQNPolicy``, which maps observations to Q-values, to the update."""

    normalizer = reward_unit = None
    accepts_channels_last = False

    def __init__(self, network: nn.Module, distribution: OutputDistribution) -> None:
        super().__init__()
        self.network = network
        self.distribution = distribution

    def compute_action_values(
        self, obs: PyTorchObs, randomness: Randomness | None = None, masks: th.Tensor | None = None
    ) -> ActionTable:
        table = QTable(self.network(obs), self.distribution)
        if masks is not None:
            table.apply_masks(masks)
        return table


type TrainableNetwork = ValueNetwork | QNetworkAdapter
