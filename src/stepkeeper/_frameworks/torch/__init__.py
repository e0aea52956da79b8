"""The adapter for PyTorch. It is imported only once the program has imported torch."""

import torch

OLDEST_VERSION = "2.6"

# By its release alone, so that a nightly or a vendor's build such as 2.6.0a0+ecf3bae counts as 2.6.
if torch.torch_version.TorchVersion(".".join(torch.__version__.split(".")[:2])) < OLDEST_VERSION:
    raise RuntimeError(
        f"stepkeeper needs torch {OLDEST_VERSION} or later, and this is torch {torch.__version__}: upgrade it"
    )
