"""A run: the loop over the model in `loop`, and the steps that it calls."""
