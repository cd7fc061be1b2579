"""Importing this trains with `model.fit` on all ranks. `seen` then has how far the weights end from
those of one process on the whole batch, and what was refused."""

import sys
from pathlib import Path

import keras
import numpy as np

from allreduce_bench.comm import Communicator
from allreduce_bench.comm.keras import BroadcastVariables, DistributedOptimizer

comm, folder = Communicator(), Path(sys.argv[1])
random = np.random.default_rng(0)
x = random.integers(9, size=(3, comm.size, 4, 5))  # steps, ranks, samples, tokens
y = random.normal(size=(3, comm.size, 4, 1))


def network(seed, has_input=True):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Embedding(9, 3), keras.layers.Flatten(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *layers] if has_input else layers)


def fitted(model, optimizer, part=comm.rank, callbacks=(), **settings):
    model.compile(optimizer, "mse", **settings)
    inputs, targets = x[:, part].reshape(-1, 5), y[:, part].reshape(-1, 1)
    model.fit(inputs, targets, len(inputs) // 3, 2, 0, [*callbacks], shuffle=False)
    return np.concatenate([weights.reshape(-1) for weights in model.get_weights()])


def momentum():
    return keras.optimizers.SGD(0.1, 0.9)


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)


def distance(weights):
    return float(np.abs(weights - one_process).max())


one_process, model = fitted(network(0), momentum(), slice(None)), network(comm.rank)
broadcast = [BroadcastVariables()]
unbuilt = fitted(network(comm.rank, False), DistributedOptimizer("adam", comm), callbacks=broadcast)
scaled_outside = keras.optimizers.LossScaleOptimizer(DistributedOptimizer("sgd"))
restoring = keras.callbacks.LambdaCallback(on_train_begin=lambda _: model.set_weights(backup))
backup = network(comm.rank).get_weights()
seen = {
    "together": distance(
        fitted(model, DistributedOptimizer(momentum()), callbacks=[*broadcast, restoring])
    ),
    "no broadcast": distance(fitted(network(comm.rank), DistributedOptimizer(momentum(), comm))),
    "no averaging": refusal(lambda: fitted(network(comm.rank), momentum(), callbacks=broadcast)),
    "unbuilt": float(np.ptp(comm.allgather(unbuilt[None]), axis=0).max()),
    "twice": refusal(lambda: DistributedOptimizer(model.optimizer)),
    "scaled outside": refusal(lambda: fitted(network(0), scaled_outside, callbacks=broadcast)),
}
if keras.backend.backend() == "tensorflow":
    seen["xla"] = refusal(lambda: fitted(network(0), DistributedOptimizer("sgd"), jit_compile=True))
model.save(saved := folder.parent / f"{folder.name}-{comm.rank}.keras")
seen["saved"] = type(keras.saving.load_model(saved).optimizer).__name__
