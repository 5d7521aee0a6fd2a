"""PULSELoCo for Hugging Face's Trainer and its subclasses, such as TRL's GRPOTrainer."""

from pulseloco.transformers._mixin import DiLoCoMixin

__all__ = ["DiLoCoMixin"]
