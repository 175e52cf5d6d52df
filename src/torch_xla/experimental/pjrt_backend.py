"""Programs import this for the `pjrt://` init method, which importing torch has registered."""
