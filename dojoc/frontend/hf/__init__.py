"""Hugging Face models as PyTorch modules, by name, folder or config. Only the code of transformers itself runs."""
