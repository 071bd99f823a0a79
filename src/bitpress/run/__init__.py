"""Carries a plan out. `pipeline` is the layer loop, and the place to start reading."""
