"""Refits a categorical network to new atoms, preserving its predictions.

Moving only the atoms would scale every Q-value. Instead the old distributions are projected on the new atoms,
which keeps their means, and the output layers are refitted to them. The projection is linear in probabilities and not
in logits, so the fit is numerical: least squares on the logits, then L-BFGS with the Q-values weighted heavily.
It runs on the CPU, since it needs double precision.
"""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_qext.learning.distributions import get_atoms, is_support_fitted, project_onto_atoms
from sb3_qext.networks.heads import combine_dueling_streams
from sb3_qext.networks.q_network import ValueNetwork
from sb3_qext.tensors import Batch

# Large weights on directions that hardly vary would magnify every later change in the hidden layers.
RIDGE = 1e-4
MAX_ITERATIONS = 30
Q_WEIGHT = 1e3


@th.no_grad()
def refit_support(network: ValueNetwork, low: float, high: float, batches: Sequence[Batch]) -> None:
    """Give the network atoms from ``low`` to ``high``, and keep its Q-values on states like those in ``batches``."""
    layers = network.get_output_layers()
    inputs = _record_layer_inputs(layers, network, batches)
    is_first_fit = not is_support_fitted(get_atoms(network.distribution))
    old_atoms = get_atoms(network.distribution).cpu().double()
    atom_count, old_width = len(old_atoms), float(old_atoms[-1] - old_atoms[0])
    get_atoms(network.distribution).copy_(th.linspace(low, high, atom_count))
    atoms = get_atoms(network.distribution).cpu().double()

    def combine_streams(streams: list[th.Tensor]) -> th.Tensor:
        return (combine_dueling_streams(*streams) if len(streams) == 2 else streams[0]).unflatten(1, (-1, atom_count))

    def compute_streams(weights: list[th.Tensor]) -> list[th.Tensor]:
        return [x @ weight.T for x, weight in zip(inputs, weights, strict=True)]

    weights = [th.cat([layer.weight, layer.bias[:, None]], dim=1).cpu().double() for layer in layers]
    old_probabilities = combine_streams(compute_streams(weights)).softmax(dim=2)
    q_values = old_probabilities @ old_atoms
    projection = project_onto_atoms(old_atoms[:, None], th.ones_like(old_atoms)[:, None], atoms)

    # Atoms that receive no probability need some for their gradients, though too little to shift the mean.
    min_probability = 1e-3 if is_first_fit else max(1e-4 * old_width / (high - low), 1e-8)
    is_unreached = projection.sum(dim=0) < min_probability
    probabilities = (old_probabilities @ projection + min_probability * is_unreached).clamp(min=1e-300)
    probabilities /= probabilities.sum(dim=2, keepdim=True)

    # Each new atom starts from the average weights of those projected onto it, which also holds for other states.
    averaging = nn.functional.normalize(projection + min_probability * is_unreached, p=1, dim=0).T
    weights = [(averaging @ weight.unflatten(0, (-1, atom_count))).flatten(0, 1) for weight in weights]

    whitenings = [_compute_whitening(x) for x in inputs]
    whitened = [x @ whitening for x, whitening in zip(inputs, whitenings, strict=True)]
    initial_logits = combine_streams(compute_streams(weights))
    residuals = probabilities.log() - initial_logits
    # Softmax is invariant to an offset of all logits, so fitting that offset would only enlarge the weights.
    residuals -= residuals.mean(dim=2, keepdim=True)
    mean_residuals = residuals.mean(dim=1, keepdim=True)
    stream_residuals = (
        [mean_residuals.flatten(1), (residuals - mean_residuals).flatten(1)]
        if len(layers) == 2
        else [residuals.flatten(1)]
    )
    deltas = [x.T @ part / len(x) for x, part in zip(whitened, stream_residuals, strict=True)]

    if not is_first_fit:
        # Single precision is enough from here, and three times as fast.
        initial_logits, probabilities, atoms, q_values = (
            x.float() for x in (initial_logits, probabilities, atoms, q_values)
        )
        whitened, deltas = [x.float() for x in whitened], [x.float().requires_grad_() for x in deltas]
        optimizer = th.optim.LBFGS(deltas, max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def compute_loss() -> th.Tensor:
            optimizer.zero_grad()
            logits = initial_logits + combine_streams([x @ delta for x, delta in zip(whitened, deltas, strict=True)])
            log_probabilities = logits.log_softmax(dim=2)
            q_errors = (log_probabilities.exp() @ atoms - q_values) / max(old_width, 1e-6 * (high - low))
            loss = Q_WEIGHT * q_errors.square().mean() - (probabilities * log_probabilities).sum(dim=2).mean()
            loss.backward()
            return loss

        optimizer.step(compute_loss)

    for layer, weight, whitening, delta in zip(layers, weights, whitenings, deltas, strict=True):
        refitted = (weight + (whitening @ delta.double()).T).to(layer.weight.dtype)
        layer.weight.copy_(refitted[:, :-1])
        layer.bias.copy_(refitted[:, -1])


def _record_layer_inputs(layers: list[nn.Linear], network: ValueNetwork, batches: Sequence[Batch]) -> list[th.Tensor]:
    """Return each layer's inputs on ``batches``, with a column of ones for its bias."""
    inputs: dict[nn.Module, list[th.Tensor]] = {layer: [] for layer in layers}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, arguments: inputs[layer].append(arguments[0])) for layer in layers
    ]
    try:
        for batch in batches:
            network.compute_action_values(batch.observations).at(batch.actions)
            network.compute_action_values(batch.next_observations).at(batch.actions)
    finally:
        for hook in hooks:
            hook.remove()
    return [nn.functional.pad(th.cat(inputs[layer]).cpu().double(), (0, 1), value=1.0) for layer in layers]


def _compute_whitening(inputs: th.Tensor) -> th.Tensor:
    """Return a matrix that makes the columns uncorrelated with unit variance, and damps directions of low variance."""
    variances, directions = th.linalg.eigh(inputs.T @ inputs / len(inputs))
    return directions / (variances.clamp(min=0) + RIDGE * variances[-1]).sqrt()
