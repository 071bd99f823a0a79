"""Changes to a block that leave its output as it is, and make its weights easier to quantize."""
