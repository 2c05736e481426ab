"""A recurrent classifier over the regions of a face. Lahiri and Roy do not specify their network, so this is ours."""

from typing import ClassVar

import numpy as np

from faceroute.arrays import Array
from faceroute.errors import InvalidConfig
from faceroute.recognizers.contracts import validate_integer

BATCH_SIZE = 64
LEARNING_RATE = 0.003
WEIGHT_DECAY = 0.1
DROPOUT_PROBABILITY = 0.3
#: Adam's decay rates for the running mean of the gradient, and of its square.
ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.999


class Recurrent:
    """An Elman network with `hidden` units that reads a vector in `steps` equal slices, each with its own weights.

    `fit` trains it for `updates` Adam steps to classify the training subjects from its hidden states, and raises
    `InvalidConfig` if the vectors have fewer dimensions than `steps`. The classifier layer is then discarded and the
    states are the output, so it also works for subjects who are enrolled later. It is written in NumPy because PyTorch
    is an optional dependency. Bundles store the names of the options and of the fitted attributes.
    """

    supervised: ClassVar[bool] = True

    def __init__(self, hidden: int = 48, steps: int = 5, updates: int = 300) -> None:
        self.hidden = validate_integer("hidden", hidden)
        self.steps = validate_integer("steps", steps)
        self.updates = validate_integer("updates", updates)

    def fit(self, vectors: Array, people: Array) -> None:
        dimension_count = vectors.shape[1]
        if dimension_count < self.steps:
            raise InvalidConfig(f"steps must be at most the {dimension_count} input dimensions, got {self.steps}")
        subject_ids, labels = np.unique(people, return_inverse=True)
        self.mean_ = vectors.mean(axis=0, dtype=np.float32)
        # The gain gives each slice a norm of about one.
        self.gain_ = np.array(np.sqrt(self.steps / max(vectors.var(axis=0).sum(), 1e-12)), np.float32)
        rng = np.random.default_rng(0)
        # `inputs_` are the input weights, and `memory_` the recurrent weights.
        self.inputs_ = rng.normal(0, 0.1, (dimension_count, self.hidden)).astype(np.float32)
        self.memory_ = rng.normal(0, 0.02, (self.hidden, self.hidden)).astype(np.float32)
        classifier_weights = rng.normal(0, 0.1, (self.steps * self.hidden, len(subject_ids))).astype(np.float32)
        self._train_weights(vectors, labels, classifier_weights, rng)

    def transform(self, vectors: Array) -> Array:
        return np.hstack(self._compute_states(self._standardize_vectors(vectors))[1:])

    def compute_gradients(self, inputs: Array, labels: Array, classifier_weights: Array) -> tuple[Array, Array, Array]:
        """Return the gradients of the summed cross-entropy for `inputs_`, `memory_` and `classifier_weights`.

        `inputs` are standardized vectors, and `labels` their class indices. This is backpropagation through time.
        """
        from scipy.special import softmax

        states = self._compute_states(inputs)
        outputs = np.hstack(states[1:])
        logit_gradients = softmax(outputs @ classifier_weights, axis=1)
        logit_gradients[np.arange(len(labels)), labels] -= 1
        state_gradients = np.hsplit(logit_gradients @ classifier_weights.T, self.steps)
        input_slices = np.array_split(inputs, self.steps, axis=1)

        input_weight_gradients: list[Array] = []
        recurrent_weight_gradient = np.zeros_like(self.memory_)
        # The gradient for a step's pre-activation. It is zero after the last step.
        delta = np.zeros_like(states[0])
        for step in reversed(range(self.steps)):
            delta = (state_gradients[step] + delta @ self.memory_.T) * (1 - states[step + 1] ** 2)
            input_weight_gradients.insert(0, input_slices[step].T @ delta)
            recurrent_weight_gradient += states[step].T @ delta
        return np.vstack(input_weight_gradients), recurrent_weight_gradient, outputs.T @ logit_gradients

    def _train_weights(
        self, vectors: Array, labels: Array, classifier_weights: Array, rng: np.random.Generator
    ) -> None:
        """Update `inputs_`, `memory_` and `classifier_weights` in place, by Adam with decoupled weight decay."""
        parameters = (self.inputs_, self.memory_, classifier_weights)
        first_moments = [np.zeros_like(weights) for weights in parameters]
        second_moments = [np.zeros_like(weights) for weights in parameters]
        for update in range(1, self.updates + 1):
            rows = rng.integers(len(vectors), size=BATCH_SIZE)
            is_kept = rng.random((BATCH_SIZE, vectors.shape[1]), np.float32) > DROPOUT_PROBABILITY
            batch = self._standardize_vectors(vectors[rows]) * is_kept / (1 - DROPOUT_PROBABILITY)
            gradients = self.compute_gradients(batch, labels[rows], classifier_weights)
            step_size = LEARNING_RATE * (1 - ADAM_BETA2**update) ** 0.5 / (1 - ADAM_BETA1**update)
            for weights, gradient, first_moment, second_moment in zip(
                parameters, gradients, first_moments, second_moments, strict=True
            ):
                first_moment += (1 - ADAM_BETA1) * (gradient - first_moment)
                second_moment += (1 - ADAM_BETA2) * (gradient * gradient - second_moment)
                weights -= step_size * (first_moment / (np.sqrt(second_moment) + 1e-8) + WEIGHT_DECAY * weights)

    def _standardize_vectors(self, vectors: Array) -> Array:
        return (vectors - self.mean_) * self.gain_

    def _compute_states(self, inputs: Array) -> list[Array]:
        """Return the initial hidden state, which is zero, and the state after each step."""
        states = [np.zeros((len(inputs), self.hidden), inputs.dtype)]
        input_slices = np.array_split(inputs, self.steps, axis=1)
        for input_slice, input_weights in zip(input_slices, np.array_split(self.inputs_, self.steps), strict=True):
            states.append(np.tanh(input_slice @ input_weights + states[-1] @ self.memory_))
        return states
