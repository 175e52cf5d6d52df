"""Programs import this for the "xla" backend, which importing torch has registered."""
