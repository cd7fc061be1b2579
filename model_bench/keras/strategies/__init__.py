"""Ways of sharing updates: one module each."""
