"""Tensors that are divided among the devices of one process, by XLA's partitioner."""
