"""MLPerf's OpenFold copies these tuning results into Triton kernels, of which there are none."""

import apex._attention  # noqa: F401

_auto_tuned_config_hopper: dict = {ranks: {} for ranks in (0, 2, 4, 8)}
