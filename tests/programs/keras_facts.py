"""Prints as JSON what only TensorFlow can tell, and saves a model to the path given."""

import json
import math
import sys

from allreduce_bench.cases.models import MODELS
from model_bench.catalog import LANGUAGE_MODELS
from model_bench.keras.models import ModelMaker
from model_bench.keras.runtime import keras
from model_bench.settings import Settings
from tests.support.models import normalised

normalised().save(sys.argv[1])
names = [name for name in MODELS if name not in LANGUAGE_MODELS]
makers = {name: ModelMaker(Settings(model=name.lower()), None) for name in names}
with keras.StatelessScope(initialize_variables=False):  # only the shapes are read
    variables = {name: makers[name]._build_named_model().trainable_variables for name in names}
variables["ResNet50"] = makers["ResNet50"]().model.trainable_variables  # as training builds it
print(json.dumps({name: [math.prod(v.shape) for v in variables[name]] for name in names}))
