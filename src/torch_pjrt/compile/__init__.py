"""The torch.compile backend, decompositions, exports and the disk cache."""
