"""Skipping padded tokens. `tokens.py` proves that they can be, and `packing.py` rewrites for it."""
