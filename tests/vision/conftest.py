from tests.parallel.conftest import two_ranks  # noqa: F401
