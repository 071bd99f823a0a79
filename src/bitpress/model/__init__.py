"""Runs any transformers model one block at a time, with no knowledge of its architecture."""
