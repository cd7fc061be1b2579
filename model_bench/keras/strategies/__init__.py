"""The Trainers for Keras: one class for each way of sharing updates."""
