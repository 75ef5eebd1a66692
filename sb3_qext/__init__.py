"""The Q-learning family as drop-in classes for Stable-Baselines3."""

import lazy_loader

# The names are listed in __init__.pyi and imported on first use, so the command line need not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
