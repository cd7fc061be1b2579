"""Fits Keras models on two ranks that differ in their gradients, data or steps, and writes what
each rank saw as JSON to FOLDER/RANK."""

import json
import sys
import warnings
from importlib import import_module
from pathlib import Path

import keras
import numpy as np

from allreduce_bench.comm import Communicator
from allreduce_bench.comm.keras import BroadcastVariables, DistributedOptimizer

warnings.filterwarnings("ignore", "Gradients do not exist")
comm, folder = Communicator(timeout=60), Path(sys.argv[1])
random = np.random.default_rng(0)
x = random.normal(size=(2, 8, 3)) + np.arange(2)[:, None, None]  # ranks, samples, features
y = (random.random((2, 8, 1)) < 0.5).astype("float32")


class Heads(keras.Model):
    """Has three heads of one shape. Half of the batch goes to each of two that are `used`."""

    def __init__(self, used):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.used, self.heads = used, [keras.layers.Dense(1) for _ in range(3)]
        for head in self.heads:
            head.build((None, 3))
        self.built = True

    def call(self, inputs):
        parts = keras.ops.split(inputs, len(self.used))
        outputs = [self.heads[head](part) for head, part in zip(self.used, parts, strict=True)]
        return keras.ops.concatenate(outputs)


def flat(model):
    return np.concatenate([weights.ravel() for weights in model.get_weights()]).tolist()


def decaying():
    """It would move a variable that was given a gradient of zero in place of none."""
    return keras.optimizers.SGD(0.1, 0.9, weight_decay=0.5)


def heads_after_fit(used, optimizer, inputs, targets, callbacks=()):
    model = Heads(used)
    model.compile(optimizer, "mse", jit_compile=False)
    model.fit(inputs, targets, len(inputs), 3, 0, [*callbacks], shuffle=False)
    return flat(model)


def different_gradients():
    """By the head that each rank uses, how far the weights end from those of one process."""
    distances = []
    for used in ([0, 1], [0, 0]):
        alone = heads_after_fit(used, decaying(), x.reshape(-1, 3), y.reshape(-1, 1))
        own = [used[comm.rank]], DistributedOptimizer(decaying(), comm), x[comm.rank], y[comm.rank]
        distances.append(float(np.abs(np.subtract(heads_after_fit(*own), alone)).max()))
    return distances


def different_variables():
    """Each rank passes only its own variable, and in the second step rank 1 has no gradient."""
    variables = [keras.Variable(np.zeros(1, "float32")) for _ in range(3)]
    optimizer = DistributedOptimizer(keras.optimizers.SGD(1.0), comm)
    optimizer.build(variables)
    gradient = keras.ops.convert_to_tensor([2.0 + 2 * comm.rank])
    optimizer.apply([gradient], [variables[comm.rank]])
    optimizer.apply([None if comm.rank else gradient], [variables[2]])
    return [float(variable.numpy()[0]) for variable in variables]


def normalised():
    keras.utils.set_random_seed(comm.rank)
    layers = [keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    metrics = [keras.metrics.AUC(name="auc")]
    optimizer = DistributedOptimizer(keras.optimizers.SGD(0.3), comm)
    model.compile(optimizer, "binary_crossentropy", metrics=metrics, jit_compile=False)
    return model


def stopping_early():
    """Rank 1's validation labels are wrong, so by its own loss it would stop before rank 0."""
    model, epochs = normalised(), []
    labels = (x[..., :1] > x[..., :1].mean()).astype("float32")
    shards = [(x[0, :3], labels[0, :3]), (x[1], 1 - labels[1])]

    def record(epoch, logs):
        whole = [np.concatenate(arrays) for arrays in zip(*shards, strict=True)]
        # Only one rank evaluates, which must need no other.
        alone = None if comm.rank else model.evaluate(*whole, verbose=0, return_dict=True)
        statistics = model.layers[0].moving_mean.numpy().tolist()
        epochs.append({"logs": dict(logs), "alone": alone, "moving mean": statistics})

    callbacks = [
        keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(folder.parent / f"{folder.name}-{comm.rank}.keras"),
        keras.callbacks.LambdaCallback(on_epoch_end=record),
        BroadcastVariables(0, comm),
    ]
    own = x[comm.rank], labels[comm.rank]
    history = model.fit(*own, 8, 30, 0, callbacks, validation_data=shards[comm.rank]).history
    found = {"epochs": epochs, "history": history, "weights": flat(model)}
    return found | {"first moving mean": (x.mean(axis=(0, 1)) / 2).tolist()}


def fit_outcome(model, samples=8, epochs=2, callbacks=(), **settings):
    """The callback has a communicator of its own, and the optimizer another."""
    own = x[comm.rank, :samples], y[comm.rank, :samples]
    try:
        return model.fit(*own, 2, epochs, 0, [*callbacks, BroadcastVariables()], **settings).history
    except Exception as error:  # TensorFlow wraps what is raised inside a graph
        return str(error)


def out_of_step():
    model, validation = normalised(), None if comm.rank else (x[0], y[0])

    def evaluate_on_rank_0(batch, logs):
        if comm.rank == 0 and batch == 1:
            model.evaluate(x[0], y[0], verbose=0)

    evaluating = keras.callbacks.LambdaCallback(on_train_batch_end=evaluate_on_rank_0)
    return {
        "fewer batches": fit_outcome(model, samples=8 - 2 * comm.rank),
        "fewer epochs": fit_outcome(model, epochs=2 - comm.rank),
        "one validates": fit_outcome(model, callbacks=[evaluating], validation_data=validation),
        "left on the model": [name for name in vars(model) if hasattr(keras.Model, name)],
    }


def fitting():
    return import_module("tests.programs.keras_fit").seen


cases = (fitting, different_gradients, different_variables, stopping_early, out_of_step)
chosen = [case for case in cases if case.__name__ in sys.argv[2:]] or cases
(folder / str(comm.rank)).write_text(json.dumps({case.__name__: case() for case in chosen}))
