"""One file per algorithm. Each offers a function that turns tensors into a call."""
