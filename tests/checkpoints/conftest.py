import warnings

import pytest


@pytest.fixture(autouse=True)
def ignore_fork_warning():
    """These tests fork their env workers, since another start method would import torch in each."""
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
