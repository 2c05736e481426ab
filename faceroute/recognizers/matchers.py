"""The built-in matchers. `contracts.Matcher` documents the arguments and results of `enrol` and `compare`."""

import math

import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.recognizers.contracts import validate_boolean, validate_integer, validate_range

MAX_NEWTON_ITERATIONS = 20
#: The perceptron's log-odds are divided by this, which puts them on roughly the scale of a cosine.
LOG_ODDS_SCALE = 10


class Cosine:
    """Scores the cosine to the mean direction of a subject's vectors."""

    def enrol(self, vectors: Array, cohort: Array) -> Array:
        return unit_length(vectors.mean(axis=0))

    def compare(self, probes: Array, templates: Array) -> Array:
        return probes @ templates.T


class NearestPhoto:
    """Scores the cosine to the nearest enrolled photo, for descriptors whose mean over poses is similar to no pose.

    A template holds `slots` vectors. With fewer photos than that, photos are repeated; with more, they are averaged.
    Bundles store the option's name.
    """

    def __init__(self, slots: int = 5) -> None:
        self.slots = validate_integer("slots", slots)

    def enrol(self, vectors: Array, cohort: Array) -> Array:
        slot_means = [vectors[slot % len(vectors) :: self.slots].mean(axis=0) for slot in range(self.slots)]
        return unit_length(np.stack(slot_means)).ravel()

    def compare(self, probes: Array, templates: Array) -> Array:
        return self._compute_cosines(probes, templates).max(axis=1).T

    def _compute_cosines(self, probes: Array, templates: Array) -> Array:
        """Return an array of shape templates x slots x probes."""
        return (templates.reshape(-1, probes.shape[1]) @ probes.T).reshape(len(templates), self.slots, len(probes))


class NearestPhotos(NearestPhoto):
    """k-NN, scored as the mean cosine to the nearest `neighbours`, because a vote would give no score to threshold.

    `slots` is as in `NearestPhoto`. Bundles store the options' names.
    """

    def __init__(self, neighbours: int = 3, slots: int = 5) -> None:
        super().__init__(slots)
        self.neighbours = validate_integer("neighbours", neighbours, 1, slots)

    def enrol(self, vectors: Array, cohort: Array) -> Array:
        slot_vectors = super().enrol(vectors, cohort).reshape(self.slots, -1)
        # Unused slots are zero, because a repeated photo would count as two neighbours.
        slot_vectors[len(vectors) :] = 0
        return slot_vectors.ravel()

    def compare(self, probes: Array, templates: Array) -> Array:
        is_filled = templates.reshape(len(templates), self.slots, -1).any(axis=2, keepdims=True)
        cosines = np.where(is_filled, self._compute_cosines(probes, templates), -np.inf)
        nearest_cosines = np.sort(cosines, axis=1)[:, -self.neighbours :]
        neighbour_counts = is_filled.sum(axis=1, dtype=np.float32).clip(1, self.neighbours)
        return (nearest_cosines.sum(axis=1, where=nearest_cosines != -np.inf) / neighbour_counts).T


class PixelTemplate(NearestPhoto):
    """Template matching (Din et al.): the fraction of pixels that agree with the best photo, minus the remainder.

    Two pixels agree if they differ by at most `2 * (1 - sensitivity)` times a pixel's root-mean-square distance from
    the mean face. `slots` is as in `NearestPhoto`. Bundles store the options' names.
    """

    def __init__(self, sensitivity: float = 0.6, slots: int = 5) -> None:
        super().__init__(slots)
        self.sensitivity = validate_range("sensitivity", sensitivity, 0, 0.99)

    def compare(self, probes: Array, templates: Array) -> Array:
        pixel_count = probes.shape[1]
        tolerance = 2 * (1 - self.sensitivity) / math.sqrt(pixel_count)
        slot_vectors = templates.reshape(-1, pixel_count)
        agreement_counts = np.array(
            [np.count_nonzero(np.abs(probes - vector) <= tolerance, axis=1) for vector in slot_vectors], np.float32
        )
        best_counts = agreement_counts.reshape(len(templates), self.slots, len(probes)).max(axis=1).T
        return 2 * best_counts / pixel_count - 1


class CohortSvm(Cosine):
    """A linear SVM of one subject against a fixed cohort, so that an enrolment retrains no other subject's model.

    The template is the direction of the SVM's weights, and calibration replaces the intercept. `penalty` is the SVM's C
    for each cohort vector. `recentre` first subtracts the cohort's mean from the cohort, so that only its covariance
    matters. Bundles store the options' names.
    """

    def __init__(self, penalty: float = 0.005, recentre: bool = False) -> None:
        self.penalty = validate_range("penalty", penalty, 1e-9, 1e9)
        self.recentre = validate_boolean("recentre", recentre)
        self._cohort_cache: tuple[Array, SvmClass] | None = None

    def enrol(self, vectors: Array, cohort: Array) -> Array:
        # The cohort is the same for every subject, and its Gram matrix is most of the cost.
        cache = self._cohort_cache
        if cache is None or cache[0] is not cohort:
            negatives = cohort - cohort.mean(axis=0) if self.recentre else cohort
            cache = (cohort, SvmClass(negatives, -1, self.penalty))
            self._cohort_cache = cache
        _, negative_class = cache
        # The subject has the same total weight as the cohort, whatever the number of photos.
        positive_class = SvmClass(vectors, 1, self.penalty * len(cohort) / len(vectors))
        return unit_length(fit_svm(positive_class, negative_class)[:-1].astype(np.float32))


class SvmClass:
    """The N x d training `vectors` of one `label`, 1 or -1. `penalty` is the SVM's C for each of them."""

    def __init__(self, vectors: Array, label: int, penalty: float) -> None:
        #: The vectors with a column of ones for the intercept, multiplied by the label.
        self.signed_vectors = np.column_stack([vectors, np.ones(len(vectors))]) * label
        self._penalty = penalty
        self._gram = self.signed_vectors.T @ self.signed_vectors
        self._sum = self.signed_vectors.sum(axis=0)

    def compute_newton_terms(self, is_beyond_margin: Array) -> tuple[Array, Array]:
        """Return this class's terms of the matrix and the right-hand side of a Newton step.

        Only the vectors within the margin contribute. Those are usually nearly all, so the terms of the others, which
        the mask `is_beyond_margin` selects, are subtracted from precomputed totals.
        """
        inactive = self.signed_vectors[is_beyond_margin]
        matrix = 2 * self._penalty * (self._gram - inactive.T @ inactive)
        right_hand_side = 2 * self._penalty * (self._sum - inactive.sum(axis=0))
        return matrix, right_hand_side


def fit_svm(*classes: SvmClass) -> Array:
    """Return the weights, followed by the intercept, of the linear SVM with squared hinge loss on `classes`.

    It solves the same problem as scikit-learn's `LinearSVC`, by Newton steps (Keerthi and DeCoste 2005). It is
    hand-written because importing scikit-learn takes longer than a verification.
    """
    identity = np.eye(classes[0].signed_vectors.shape[1])
    beyond_margin_masks = [np.zeros(len(svm_class.signed_vectors), bool) for svm_class in classes]
    for _ in range(MAX_NEWTON_ITERATIONS):
        terms = map(SvmClass.compute_newton_terms, classes, beyond_margin_masks)
        matrices, right_hand_sides = zip(*terms, strict=True)
        weights = np.linalg.solve(sum(matrices, identity), sum(right_hand_sides))
        previous_masks = beyond_margin_masks
        beyond_margin_masks = [svm_class.signed_vectors @ weights >= 1 for svm_class in classes]
        if all(map(np.array_equal, previous_masks, beyond_margin_masks)):
            break
    return weights


class Perceptron:
    """A network with one layer of `hidden` units, trained on one subject against the cohort (Din et al.).

    Training is `epochs` steps of full-batch gradient descent, with the learning rate `rate` and with `momentum`. The
    weights are the template. It is hand-written because enrolment is part of serving, and importing scikit-learn takes
    longer than an enrolment. Bundles store the options' names.
    """

    def __init__(self, hidden: int = 10, rate: float = 0.1, momentum: float = 0.1, epochs: int = 200) -> None:
        self.hidden = validate_integer("hidden", hidden)
        self.epochs = validate_integer("epochs", epochs)
        self.rate = validate_range("rate", rate, 1e-4, 1)
        self.momentum = validate_range("momentum", momentum, 0, 0.99)

    def enrol(self, vectors: Array, cohort: Array) -> Array:
        examples = np.vstack([vectors, cohort])
        # Each input is scaled to a range of one. Centring it only shifts the biases, and speeds up convergence.
        input_means = examples.mean(axis=0)
        input_ranges = np.ptp(examples, axis=0).clip(min=1e-6)
        inputs = np.column_stack([(examples - input_means) / input_ranges, np.ones(len(examples))]).astype(np.float32)
        class_sizes = [len(vectors), len(cohort)]
        targets = np.repeat(np.array([1, 0], np.float32), class_sizes)
        # The subject has the same total weight as the cohort, whatever the number of photos.
        example_weights = np.repeat(np.reciprocal(class_sizes, dtype=float).astype(np.float32), class_sizes)
        parameters = self._train_network(inputs, targets, example_weights)

        # Fold the input scaling into the hidden layer, so that `compare` takes unscaled vectors.
        hidden_weights, _, _ = self._split_parameters(parameters)
        hidden_weights[:-1] /= input_ranges[:, None]
        hidden_weights[-1] -= input_means @ hidden_weights[:-1]
        return parameters

    def compare(self, probes: Array, templates: Array) -> Array:
        log_odds = []
        for hidden_weights, output_weights, output_bias in map(self._split_parameters, templates):
            activations = np.tanh(probes @ hidden_weights[:-1] + hidden_weights[-1])
            log_odds.append(activations @ output_weights + output_bias)
        return np.stack(log_odds, axis=1) / LOG_ODDS_SCALE

    def _train_network(self, inputs: Array, targets: Array, example_weights: Array) -> Array:
        """Return the flat parameters after gradient descent on the weighted cross-entropy."""
        parameter_count = self.hidden * (inputs.shape[1] + 1) + 1
        parameters = np.random.default_rng(0).normal(0, 0.1, parameter_count).astype(np.float32)
        hidden_weights, output_weights, output_bias = self._split_parameters(parameters)
        velocity = np.zeros_like(parameters)
        for _ in range(self.epochs):
            activations = np.tanh(inputs @ hidden_weights)
            # This form of the logistic function cannot overflow.
            probabilities = 0.5 + 0.5 * np.tanh((activations @ output_weights + output_bias) / 2)
            errors = example_weights * (probabilities - targets)
            hidden_gradient = inputs.T @ (errors[:, None] * output_weights * (1 - activations**2))
            gradient = np.concatenate([hidden_gradient.ravel(), errors @ activations, [errors.sum()]])
            velocity = self.momentum * velocity - self.rate * gradient
            parameters += velocity
        return parameters

    def _split_parameters(self, parameters: Array) -> tuple[Array, Array, Array]:
        """Return views of the hidden weights, whose last row is the biases, the output weights and the output bias."""
        output_start = -self.hidden - 1
        return parameters[:output_start].reshape(-1, self.hidden), parameters[output_start:-1], parameters[-1:]
