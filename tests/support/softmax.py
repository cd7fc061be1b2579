"""Softmax regression in numpy: a whole Trainer with no framework, for model_bench's own logic."""

import contextlib
import itertools
import time

import numpy as np

from model_bench.command import Train
from model_bench.sampling import Assignment, worker_batches
from model_bench.session import Session
from model_bench.trainer import (
    Configuration,
    Framework,
    ReceivedSum,
    StandaloneTransfer,
    Step,
    StepResult,
    Trainer,
)
from tests.support.threads import job_on_threads


class Softmax(Trainer):
    def __init__(self, strategy, settings, world, data):
        self._settings, self._world, self._data = settings, world, data
        self._summed = strategy == "allreduce"
        inputs, classes = (int(np.prod(data.shape)), data.classes) if data else (6, 3)
        self._weights = np.random.default_rng(settings.seed + world.rank).random((inputs, classes))
        self._steps = 0
        backend = settings.backend if self._summed else "none"
        self.configuration = Configuration(
            backend, data.shape if data else (inputs,), [self._weights.size], 8
        )

    world = property(lambda self: self._world)
    steps_taken = property(lambda self: self._steps)

    @property
    def assignment(self):
        world = self._world
        return Assignment([world.rank], world.size, self._summed, self._settings.batch_size)

    def synthetic_steps(self):
        random, size = np.random.default_rng(self._world.rank), self._settings.batch_size
        weights = np.full(size, 1 / size / (self._world.size if self._summed else 1))
        batch = random.random((size, 6)), random.integers(3, size=size), weights
        return itertools.repeat(Step([batch], size))

    def real_steps(self, samples):
        data = self._data
        for own, weights in worker_batches(samples, self.assignment, self._world.rank):
            inputs = data.images[own].reshape(own.size, -1) / data.scale
            yield Step([(inputs, data.labels[own], weights)], int(np.count_nonzero(weights)))

    def step(self, step):
        loss, gradient = self.differentiate(*step.batches[0])
        computed_at = time.time()
        self._weights -= self._settings.effective_learning_rate * (
            self.sum(gradient) if self._summed else gradient
        )
        self._steps += 1
        return StepResult(loss, computed_at)

    def differentiate(self, inputs, labels, weights):
        chances = np.exp(inputs @ self._weights)
        chances /= chances.sum(axis=1, keepdims=True)
        truth = np.eye(chances.shape[1])[labels]
        loss = float(-np.log((chances * truth).sum(axis=1)) @ weights)
        return loss, inputs.T @ ((chances - truth) * weights[:, None])

    def sum(self, values):
        return self._world.reduce(values, "sum")

    def count_correct(self, step):
        inputs, labels, weights = step.batches[0]
        return int((((inputs @ self._weights).argmax(axis=1) == labels) & (weights > 0)).sum())

    def broadcast_state(self):
        self._weights, self._steps = self._world.broadcast((self._weights, self._steps))

    def weights(self):
        return [[self._weights]]

    def snapshot(self):
        return [self._weights.copy(), np.array(self._steps)]

    def restore(self, values):
        self._weights, self._steps = values[0].copy(), int(values[1])

    def regroup(self, world):
        self._world = world
        self.broadcast_state()

    def send_known_values(self, values_for):
        if not self._summed:
            return None
        return ReceivedSum([self.sum(values_for(self._world.rank)[0])], range(self._world.size))

    def standalone_transfers(self, settings):
        return contextlib.nullcontext(
            [StandaloneTransfer("reduce", 8, lambda: self.sum(self._weights))]
        )

    def without_communication(self):
        return type(self)("independent", self._settings, self._world, self._data)

    def tracing(self, folder):
        return contextlib.nullcontext()

    def wait_for_devices(self):
        pass


class Numpy(Framework):
    device, threads, packages = "CPU", 1, ["numpy"]

    def __init__(self, world, trainer):
        self._world, self._trainer = world, trainer

    def select_model(self, settings, data):
        self._settings, self._data = settings, data
        return "Softmax"

    def make_trainer(self, strategy):
        return self._trainer(strategy, self._settings, self._world, self._data)


def train_softmax(flags="", ranks=2, trainer=Softmax):
    class TrainSoftmax(Train):
        def run(self, run):
            Session(self._settings, run, Numpy(run.world, trainer)).train()

    steps = "--batch-size 4 --num-warmup-batches 2 --num-batches-per-iter 2 --num-iters 3"
    return job_on_threads(TrainSoftmax, f"--seed 0 {steps} {flags}", ranks)
