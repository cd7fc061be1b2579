"""A Horovod loop over a Keras model. Takes the model's name, the batch size and the steps.
Prints "0 samples-a-second" for one worker."""

import sys
import time

from allreduce_bench.frameworks.loading import load_horovod

hvd = load_horovod()  # first, so that MPI's symbols come before TensorFlow's

from model_bench.keras.models import ModelMaker  # noqa: E402
from model_bench.keras.runtime import keras, tf  # noqa: E402
from model_bench.settings import Settings  # noqa: E402

name, (batch_size, warm_up, steps) = sys.argv[1], map(int, sys.argv[2:])
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
hvd.init()
model, optimizer = ModelMaker(Settings(model=name), None)().model, keras.optimizers.SGD(0.01)
images = tf.random.uniform((batch_size, *model.input_shape[1:]))
labels = tf.random.uniform((batch_size,), maxval=model.output_shape[1], dtype=tf.int32)
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = loss_of(labels, model(images, training=True))
    # Horovod's own tape fails on the variables of Keras 3.
    gradients = [hvd.allreduce(one) for one in tape.gradient(loss, model.trainable_variables)]
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


for _ in range(warm_up):
    step()
start = time.perf_counter()
for _ in range(steps):
    step()
if hvd.rank() == 0:
    print(0, batch_size * steps / (time.perf_counter() - start))
