"""`run` puts this folder on PYTHONPATH, so it holds one module only."""
