"""Reverse-mode differentiation of the generic op. No tensor operation has a rule of its own."""

from dojoc.ir.autodiff.repeats import gradients_of
from dojoc.ir.autodiff.reverse import vjp

__all__ = ["gradients_of", "vjp"]
