"""Writes an agent's policy as an ONNX file."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.agents.core.policies import QPolicy
from sb3_qext.agents.core.rollout_algorithm import RolloutAlgorithm
from sb3_qext.agents.fitted.policies import RegressorPolicy
from sb3_qext.agents.serialization.vec_normalize import load_vec_normalize
from sb3_qext.agents.tabular.state_index import SubspaceKey, get_subspaces
from sb3_qext.agents.tabular.table import TabularPolicy
from sb3_qext.backends.export_tracing import suppress_torchvision_warnings, trace_through_autograd
from sb3_qext.choices import Choices
from sb3_qext.export.actors import (
    Actor,
    ContinuousActor,
    ExportedPolicy,
    FittedNetworkActor,
    NetworkActor,
    TabularActor,
)
from sb3_qext.export.inputs import ObservationInput, make_example_batches
from sb3_qext.export.regressors import RegressorActor, inline_regressors
from sb3_qext.export.validity import get_invalid_action
from sb3_qext.extras import require_extra
from sb3_qext.files import replace_file_atomically

if TYPE_CHECKING:
    import onnx_ir

type NormalizerSource = VecNormalize | str | Path | Literal[False] | None

OPSET = 18


def export_onnx(
    model: BaseAgent,
    path: str | Path,
    *,
    vec_normalize: NormalizerSource = None,
    channels_last: bool | None = None,
    include_q_values: bool = False,
    trusted: bool = False,
) -> Path:
    """Write ``model.predict(observations, deterministic=True)`` for batches of any size, and return the file's path.

    The input is named ``observation``; a Dict has one input for each key. A model that learned with action masks
    takes them as ``action_masks``. The output is named ``actions``. A row with an invalid observation or an empty
    mask gets an action outside the space: -1 for ``Discrete(n)``, and NaN for a Box of floats.

    :param path: The file. ``.onnx`` is appended if its name has no extension. Another extension raises a ValueError.
    :param vec_normalize: The statistics to include in the graph, or their file. By default, those that the model
        was trained under. With False the file takes observations that are already normalized.
    :param channels_last: Whether images are height, width, channels. By default as the env returned them, and True
        if a zip does not record that.
    :param include_q_values: Add a second output, ``q_values``, which equals ``model.q_values(observations)``. For Box
        actions it is the value of the chosen action.
    :param trusted: Allow the ``vec_normalize`` file to run code. By default, only known types are read from it.
    """
    with require_extra():
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass, CommonSubexpressionEliminationPass, NameFixPass
        from onnxscript import optimizer

    path = _resolve_output_path(path)
    if not isinstance(model, BaseAgent):
        raise ValueError(f"`model` must be an sb3_qext agent, not {type(model).__name__}. Use `sb3_qext.DQN.load`.")
    inputs = _make_inputs(model, channels_last, _resolve_normalizer(model, vec_normalize, trusted))
    input_names = [entry.name for entry in inputs]
    output_names = ["greedy_actions" if "actions" in input_names else "actions"]
    if include_q_values:
        output_names.append("action_values" if "q_values" in input_names else "q_values")
    with _use_default_torch_modes(), suppress_torchvision_warnings():
        examples = make_example_batches(inputs)
        if isinstance(model, RolloutAlgorithm) and model.learned_with_masks:
            input_names.append("legal_actions" if "action_masks" in input_names else "action_masks")
            examples.append(th.ones(len(examples[0]), Choices(model.action_space).width, dtype=th.bool))
        program = th.onnx.export(
            _trace_policy(ExportedPolicy(inputs, _make_actor(model), model.action_space, include_q_values), examples),
            input_names=input_names,
            output_names=output_names,
            # Only names the axis, which all inputs share.
            dynamic_shapes=([{0: "batch"}, *(None for _ in input_names[1:])],),
            opset_version=OPSET,
            dynamo=True,
            # The optimizer rewrites `x + 1e-8` to `x`, which removes the guards against division by zero.
            optimize=False,
            verbose=False,
        )
    assert program is not None
    if isinstance(model.policy, RegressorPolicy):
        inline_regressors(program.model, model.policy.regressors)
    optimizer.fold_constants(program.model)
    if include_q_values:
        # The two outputs share one forward pass.
        CommonSubexpressionEliminationPass()(program.model)
    optimizer.remove_unused_nodes(program.model)
    # A key of the observation may collide with the name of an intermediate value.
    NameFixPass()(program.model)
    # Each node would carry a stack trace, with local file paths.
    ClearMetadataAndDocStringPass()(program.model)
    _add_metadata(program.model, model, inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
    return path


def _resolve_output_path(requested_path: str | Path) -> Path:
    path = Path(requested_path).expanduser()
    if path.suffix.lower() == ".onnx":
        return path
    # The end of a name such as `dqn_lr0.001` or `policy.v2` is not an extension.
    if path.suffix[1:].isalpha():
        raise ValueError(f"`path` must end in .onnx, got {path}.")
    return Path(f"{path}.onnx")


@contextmanager
def _use_default_torch_modes() -> Iterator[None]:
    """The caller's autocast, inference mode and default dtype would be traced into the graph."""
    default_dtype = th.get_default_dtype()
    th.set_default_dtype(th.float32)
    try:
        with th.autocast("cpu", enabled=False), th.inference_mode(False):
            yield
    finally:
        th.set_default_dtype(default_dtype)


def _add_metadata(onnx_model: onnx_ir.Model, model: BaseAgent, inputs: list[ObservationInput]) -> None:
    agent_name = type(model).__name__
    input_spaces = {entry.name: str(entry.space) for entry in inputs}
    onnx_model.producer_name, onnx_model.producer_version = "sb3-qext", version("sb3-qext")
    onnx_model.doc_string = f"The deterministic policy of a {agent_name} after {model.num_timesteps} timesteps."
    onnx_model.metadata_props.update(
        agent=agent_name,
        sb3_qext_version=onnx_model.producer_version,
        observation_space=input_spaces["observation"] if inputs[0].key is None else json.dumps(input_spaces),
        action_space=str(model.action_space),
        invalid_action=json.dumps(get_invalid_action(model.action_space).tolist()),
    )


def _make_actor(model: BaseAgent) -> Actor:
    policy = cast(QPolicy, model.policy)
    match model.family:
        case "tabular":
            return TabularActor(cast(TabularPolicy, model.policy))
        case "continuous":
            return ContinuousActor(policy, cast(spaces.Box, model.action_space))
        case "fitted":
            return RegressorActor(policy) if isinstance(policy, RegressorPolicy) else FittedNetworkActor(policy)
    return NetworkActor(policy)


@th.no_grad()
def _trace_policy(policy: ExportedPolicy, examples: list[th.Tensor]) -> th.export.ExportedProgram:
    """After a failure, the ONNX exporter's own tracing would fall back to a trace that is valid for one batch size."""
    policy.eval()
    module = trace_through_autograd(policy, examples) if policy.actor.uses_autograd else policy
    batch_axes = [{0: th.export.Dim.AUTO} for _ in examples]
    program = th.export.export(module, (examples,), dynamic_shapes=(batch_axes,), strict=False)
    if not program.range_constraints:
        raise ValueError("The network fixes the batch size: in your own layers, write `x.shape[0]` for `len(x)`.")
    return program


def _make_inputs(
    model: BaseAgent, channels_last: bool | None, normalizer: VecNormalize | None
) -> list[ObservationInput]:
    subspaces = get_subspaces(model.observation_space)
    transposed_keys: Collection[SubspaceKey] | None = (
        model.get_transposed_image_keys() if channels_last is None else None
    )
    if transposed_keys is None:
        transposed_keys = [] if channels_last is False else [key for key in subspaces if is_image_space(subspaces[key])]
    return [ObservationInput(key, space, key in transposed_keys, normalizer) for key, space in subspaces.items()]


def _resolve_normalizer(model: BaseAgent, source: NormalizerSource, trusted: bool) -> VecNormalize | None:
    if isinstance(source, str | Path):
        return load_vec_normalize(source, trusted=trusted)
    if source is not None:
        if source is not False and not isinstance(source, VecNormalize):
            raise ValueError(f"`vec_normalize` must be a VecNormalize, its file or False, not {source!r}.")
        return source or None
    # sb3_qext's agents set `_last_original_obs` only under VecNormalize, and SB3's always do.
    if (normalizer := model.get_training_normalizer()) is None and model._last_original_obs is not None:
        raise ValueError(
            "The model was trained under VecNormalize, whose statistics are not in its zip, or by SB3, which does "
            "not record whether it was. Pass their file as `vec_normalize` (--vec-normalize), or False "
            "(--no-vec-normalize) if there was none or the caller normalizes."
        )
    return normalizer
