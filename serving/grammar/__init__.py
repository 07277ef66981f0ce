"""Constrained decoding: the grammars that requests ask for, and the tokens that they allow."""
