"""The adapter for PyTorch. It is imported only once the program has imported torch."""

import torch

# By its release alone, so that a vendor's build such as 2.9.0a0+145a3a7 counts as 2.9.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 9):
    raise RuntimeError(
        f"stepkeeper needs torch 2.9 or later, and this is torch {torch.__version__}: upgrade it"
    )
