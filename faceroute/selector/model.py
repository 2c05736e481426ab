"""The selector's model, which predicts from quality alone how each route would perform on a comparison."""

import hashlib
from dataclasses import dataclass

import numpy as np

from faceroute.arrays import Array
from faceroute.quality.vector import RECOGNISABILITY_COLUMN, YAW_COLUMN

# The forest predicts three probabilities for each route.
#: That the route decides the comparison, and correctly.
DECIDED_OUTPUT = 0
#: That it does not accept a genuine attempt.
NOT_ACCEPTED_OUTPUT = 1
#: That it rejects a genuine attempt early which a later route would accept.
FALSE_EARLY_REJECT_OUTPUT = 2

EASY_MIN_RECOGNISABILITY = 0.93
EASY_MAX_YAW_DEGREES = 35
EASY_MIN_PHOTO_COUNT = 3


def build_selector_inputs(probe_quality: Array, reference_quality: Array, photo_counts: Array) -> Array:
    """Return one row for each of N comparisons: both quality vectors, their absolute difference, and the photo count.

    `probe_quality` and `reference_quality` are N x M. The latter is the mean over the reference's photos.
    """
    differences = np.abs(probe_quality - reference_quality)
    columns = [probe_quality, reference_quality, differences, photo_counts[:, None]]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def is_easy(inputs: Array) -> Array:
    """Return which rows of selector `inputs` have a frontal probe, several reference photos and high recognisability.

    Genuine attempts of this type almost never score low, so a route may reject them at a higher LLR.
    """
    reference_column = inputs.shape[1] // 3 + RECOGNISABILITY_COLUMN
    recognisability = np.minimum(inputs[:, RECOGNISABILITY_COLUMN], inputs[:, reference_column])
    is_frontal = np.abs(inputs[:, YAW_COLUMN]) <= EASY_MAX_YAW_DEGREES
    return (recognisability >= EASY_MIN_RECOGNISABILITY) & is_frontal & (inputs[:, -1] >= EASY_MIN_PHOTO_COUNT)


@dataclass(frozen=True)
class Forest:
    """XGBoost's trees for several outputs as plain arrays, so that serving need not import XGBoost.

    Every tree is complete, with the children of node n at 2n+1 and 2n+2. Shapes start with outputs x trees. The field
    names are stored in bundles and sent to edge devices, so they must not change.
    """

    #: The input column that each internal node tests.
    columns: Array
    #: The value from which each internal node takes its right child.
    splits: Array
    leaves: Array
    #: Each output's log-odds before quality is known.
    priors: Array

    @property
    def digest(self) -> str:
        """The SHA-256 of the arrays."""
        return hashlib.sha256(b"".join(array.tobytes() for array in vars(self).values())).hexdigest()

    def predict_probabilities(self, inputs: Array) -> Array:
        """Return N x outputs probabilities for N rows of `inputs`. All trees descend together, one level at a time."""
        output_count, tree_count, split_count = self.splits.shape
        tree_indices = np.arange(output_count * tree_count)
        tree_offsets = tree_indices * split_count
        rows = np.arange(len(inputs))[:, None]
        nodes = np.zeros((len(inputs), len(tree_indices)), np.intp)
        for _ in range(split_count.bit_length()):
            flat_nodes = tree_offsets + nodes
            takes_right_child = inputs[rows, self.columns.take(flat_nodes)] >= self.splits.take(flat_nodes)
            nodes += nodes + 1 + takes_right_child
        leaf_values = self.leaves.take(tree_offsets + tree_indices + nodes - split_count)
        margins = leaf_values.reshape(len(inputs), output_count, tree_count).sum(axis=2)
        return 1 / (1 + np.exp(-margins - self.priors))

    def select_outputs(self, outputs: Array) -> "Forest":
        """Return a forest with only the outputs at the indices `outputs`."""
        return Forest(*(array[outputs] for array in vars(self).values()))

    def make_quality_independent(self) -> "Forest":
        """Return a forest that predicts the priors for every input. It is the baseline for what quality adds."""
        return Forest(self.columns, self.splits, np.zeros_like(self.leaves), self.priors)
