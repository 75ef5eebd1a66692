"""The FX graph backend must differ from eager execution in speed only."""

import pytest
from gymnasium.wrappers import TimeLimit

from examples.advantage_learning import AdvantageDQN
from sb3_qext import DQN, NAF, QTOpt, Rainbow
from sb3_qext.backends.fx_graph import FX_GRAPH
from sb3_qext.learning import backend_selection
from sb3_qext.learning.update import Update
from tests.agents.test_masks import make_ring_env
from tests.backends.cases import STRUCTURAL_CHANGES, TENSOR_CHANGES, ScalingExtractor
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, Slider, flatten_weights

pytestmark = pytest.mark.usefixtures("short_support_refit")

SMALL_SETTINGS = {"seed": 0, "learning_starts": 20, "buffer_size": 200, "batch_size": 8, "compile": False}
ONE_LAYER = {"policy_kwargs": {"net_arch": [8]}}


def make_discrete_factory(kind="vector", agent=DQN, **options):
    return lambda: agent(
        POLICY_BY_OBSERVATION_KIND[kind], Counter(kind, limit=9), **SMALL_SETTINGS | ONE_LAYER | options
    )


def train_eager_and_traced(make_model, monkeypatch, callback=lambda model: True):
    def train_model():
        model = make_model()
        return model.learn(60, lambda *_: callback(model))

    eager = train_model()
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    return eager, train_model()


CASES = {
    "plain": make_discrete_factory(),
    "rainbow": make_discrete_factory("dict", Rainbow),
    "implicit": make_discrete_factory(distribution="implicit", n_quantiles=4, munchausen=True, normalize_rewards=True),
    "images": make_discrete_factory("image", augment=True, normalize_observations="all"),
    "masks": lambda: DQN("MlpPolicy", TimeLimit(make_ring_env(), 9), double=True, **SMALL_SETTINGS),
    "naf": lambda: NAF("MlpPolicy", Slider(), **SMALL_SETTINGS | ONE_LAYER),
    "search": lambda: QTOpt("MlpPolicy", Slider(), maximizer_kwargs={"n_rounds": 1}, **SMALL_SETTINGS | ONE_LAYER),
}


@pytest.mark.parametrize("case", CASES)
def test_fx_graph_equals_eager_bitwise(case, monkeypatch):
    def forbid_eager_passes(model):
        if model._learner.backend is FX_GRAPH:
            monkeypatch.setattr(Update, "forward", None)
        return True

    eager, traced = train_eager_and_traced(CASES[case], monkeypatch, forbid_eager_passes)
    assert (eager._learner.backend, traced._learner.backend, traced.compiled) == (None, FX_GRAPH, False)
    assert flatten_weights(traced.policy).equal(flatten_weights(eager.policy))
    assert (traced.replay_buffer.actions == eager.replay_buffer.actions).all()
    for actual, expected in zip(traced.q_net.parameters(), eager.q_net.parameters(), strict=True):
        assert actual.grad.equal(expected.grad)


@pytest.mark.parametrize("change", TENSOR_CHANGES)
def test_fx_graph_follows_tensor_changes(change, monkeypatch):
    def apply_change(model):
        if model.num_timesteps == 41:
            change(model)
        return True

    eager, traced = train_eager_and_traced(make_discrete_factory(exploration_final_eps=0.0), monkeypatch, apply_change)
    assert traced._learner.backend is FX_GRAPH
    assert flatten_weights(traced.policy).equal(flatten_weights(eager.policy))
    assert traced.q_net.q_net[0].weight.grad.equal(eager.q_net.q_net[0].weight.grad)


@pytest.mark.parametrize("change", STRUCTURAL_CHANGES)
def test_structural_change_invalidates_fx_graph(change, monkeypatch):
    def apply_change(model):
        if model.num_timesteps == 40:
            change(model)
        return True

    eager, traced = train_eager_and_traced(make_discrete_factory(), monkeypatch, apply_change)
    assert flatten_weights(traced.policy).equal(flatten_weights(eager.policy))


def test_later_learn_call_retraces_after_change(monkeypatch):
    def train_model():
        env = Counter(limit=9)
        env.action_masks = lambda: [True, False, True]
        model = DQN("MlpPolicy", env, use_masking=False, **SMALL_SETTINGS).learn(40)
        model.q_net.distribution.huber_delta = 0.01
        model.learn(40)
        model.replay_buffer.reset()
        model.use_masking = True
        return model.learn(40)

    eager = train_model()
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    assert flatten_weights(train_model().policy).equal(flatten_weights(eager.policy))


def test_returned_actions_do_not_alias_static_tensors(monkeypatch):
    monkeypatch.setattr(backend_selection, "MIN_UPDATES_TO_TRACE", 0)
    model, recorded_actions = make_discrete_factory(noisy=True, noise_sigma=5.0)(), []
    model.learn(60, lambda variables, _: recorded_actions.append(variables["actions"]) or True)
    assert len({int(actions[0]) for actions in recorded_actions[20:]}) > 1
    assert [actions[0] for actions in recorded_actions] == model.replay_buffer.actions[:60].ravel().tolist()


@pytest.mark.parametrize(
    "make_model",
    [
        make_discrete_factory(agent=AdvantageDQN),
        make_discrete_factory(policy_kwargs={"features_extractor_class": ScalingExtractor}),
    ],
)
def test_user_code_is_not_traced(make_model, monkeypatch):
    assert train_eager_and_traced(make_model, monkeypatch)[1]._learner.backend is None
