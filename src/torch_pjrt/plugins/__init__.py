"""Finding and describing PJRT plugins. `torch_pjrt.plugin` chooses among them."""
