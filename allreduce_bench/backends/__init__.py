"""How bytes move: one module or package per backend."""
