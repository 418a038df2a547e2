import warnings

import pytest


@pytest.fixture
def mask_may_expand():
    """For a model that computes with its mask in some releases."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model computes with its attention mask")
        yield
