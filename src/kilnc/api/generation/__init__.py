"""Generating text: a thin loop around a model's stream. The speed is all the compiler's."""

from kilnc.api.generation.generator import TextGenerator

__all__ = ["TextGenerator"]
