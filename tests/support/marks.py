"""Cases that only `make test-slow` runs."""

from functools import partial

import pytest

slow = partial(pytest.param, marks=pytest.mark.slow)
