"""How far a checkpoint is from its source, measured on its saved bytes."""
