"""Training with Keras on TensorFlow. Only this package may import them."""
