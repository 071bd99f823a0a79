"""The files that hold an output's tensors. A format names its `container`."""
