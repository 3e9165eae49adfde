"""Find out which pretrained model to fine-tune on your pictures."""

__version__ = "0.1.0"
