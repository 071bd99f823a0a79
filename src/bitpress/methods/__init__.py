"""Ways to choose codes. A method sees tensors `[batch, out, in]`, never a module or a file."""
