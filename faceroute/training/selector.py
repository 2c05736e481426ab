"""Train the selector: XGBoost predicts each route's outcome on a comparison from the quality of its photos."""

import json
from collections.abc import Sequence

import numpy as np

from faceroute.arrays import Array
from faceroute.errors import ModelUnavailable
from faceroute.selector.cascade import Plan, apply_route_thresholds
from faceroute.selector.model import Forest
from faceroute.selector.policy import GENUINE_PRIOR
from faceroute.training.config import SelectorConfig
from faceroute.training.scoring import ScoredTrials

try:
    import xgboost
except ValueError as error:  # XGBoost raises a ValueError if its shared library fails to load.
    raise ModelUnavailable(
        "training needs XGBoost, which failed to load; on macOS, run `brew install libomp`"
    ) from error

MAX_TRAINING_PAIRS = 30_000
# No input reaches this split value. It is finite because edge devices receive the forest as JSON.
UNREACHABLE_SPLIT = np.finfo(np.float32).max


def fit_forest(scored: ScoredTrials, plan: Plan, config: SelectorConfig, seed: int) -> Forest:
    """Return the selector's forest, trained with `config` and `seed` on the outcomes of `scored` under `plan`.

    It has three groups of outputs, with one output per route in each: the probability that the route decides
    correctly; that it does not accept a genuine attempt; and that it rejects a genuine attempt that a later route
    accepts.
    """
    pairs = scored.pairs
    genuine_scale = GENUINE_PRIOR / pairs.weights[pairs.genuine].sum()
    impostor_scale = (1 - GENUINE_PRIOR) / pairs.weights[~pairs.genuine].sum()
    pairs = pairs.replace_weights(np.where(pairs.genuine, genuine_scale, impostor_scale) * pairs.weights)
    pairs = pairs.subsample_pairs(MAX_TRAINING_PAIRS, seed)
    scored = ScoredTrials(scored.trials, scored.routes, pairs)
    genuine = pairs.genuine
    weights = pairs.weights / pairs.weights.mean()
    inputs = scored.trials.build_selector_inputs(pairs.probes, pairs.templates)

    correct, accepted, rejected = np.zeros((3, len(scored.routes), len(pairs)), bool)
    for index, route in enumerate(scored.routes):
        if route not in plan.routes:
            continue
        accepts, decides = apply_route_thresholds(plan, plan.routes.index(route), scored.get_evidence(route), inputs)
        accepted[index] = accepts
        rejected[index] = decides & ~accepts
        correct[index] = decides & (accepts == genuine)
    accepted_later = np.logical_or.accumulate(accepted[::-1])[::-1]

    forests = [fit_output(inputs, labels, weights, config, seed) for labels in correct]
    for labels in np.concatenate([~accepted, rejected & accepted_later]):
        forests.append(fit_output(inputs[genuine], labels[genuine], weights[genuine], config, seed))
    return concatenate_forests(forests)


def fit_output(inputs: Array, labels: Array, weights: Array, config: SelectorConfig, seed: int) -> Forest:
    """Return the trees of `fit_booster`, which describes the parameters, as a forest with one output."""
    booster, prior = fit_booster(inputs, labels, weights, config, seed)
    return convert_booster(booster, prior, config.depth)


def concatenate_forests(forests: Sequence[Forest]) -> Forest:
    """Return one forest with the outputs of all `forests`, which must have the same tree count and depth."""
    return Forest(
        columns=np.concatenate([forest.columns for forest in forests]),
        splits=np.concatenate([forest.splits for forest in forests]),
        leaves=np.concatenate([forest.leaves for forest in forests]),
        priors=np.concatenate([forest.priors for forest in forests]),
    )


def fit_booster(
    inputs: Array, labels: Array, weights: Array, config: SelectorConfig, seed: int
) -> tuple[xgboost.Booster, float]:
    """Fit logistic boosted trees to the rows of `inputs`, with `labels` in [0, 1], sample `weights` and `seed`.

    `config` sets the tree count and depth. Return the booster and its prior probability.
    """
    prior = float(np.average(labels, weights=weights).clip(1e-4, 1 - 1e-4))
    parameters = {
        "objective": "binary:logistic",
        "base_score": prior,
        "max_depth": config.depth,
        # Each photo occurs in many pairs, so small leaves would overfit to individual photos.
        "min_child_weight": len(labels) / 250 * prior * (1 - prior),
        "eta": 0.25,
        "nthread": 1,
        "seed": seed,
    }
    return xgboost.train(parameters, xgboost.DMatrix(inputs, labels, weight=weights, nthread=1), config.trees), prior


def convert_booster(booster: xgboost.Booster, prior: float, depth: int) -> Forest:
    """Return `booster` and its `prior` probability as a forest of complete binary trees of `depth`, with one output.

    A leaf at a smaller depth is moved down to its leftmost descendant.
    """
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    inner_node_count = 2**depth - 1
    columns = np.zeros((len(trees), inner_node_count), np.intp)
    splits = np.full((len(trees), inner_node_count), UNREACHABLE_SPLIT, np.float32)
    leaves = np.zeros((len(trees), inner_node_count + 1), np.float32)
    for tree_index, tree in enumerate(trees):
        stack = [(0, 0)]  # XGBoost's node id, and the node's position in the complete tree.
        while stack:
            node, position = stack.pop()
            if position >= inner_node_count:
                # XGBoost stores the value of a leaf in `split_conditions`.
                leaves[tree_index, position - inner_node_count] = tree["split_conditions"][node]
            elif tree["left_children"][node] < 0:
                stack.append((node, 2 * position + 1))
            else:
                columns[tree_index, position] = tree["split_indices"][node]
                splits[tree_index, position] = tree["split_conditions"][node]
                stack.append((tree["left_children"][node], 2 * position + 1))
                stack.append((tree["right_children"][node], 2 * position + 2))
    return Forest(columns[None], splits[None], leaves[None], np.log([prior / (1 - prior)]))
