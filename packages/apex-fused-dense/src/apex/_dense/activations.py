"""The activations' codes. Needs no PyTorch."""

# The first three are Apex's codes for MLP. activation.cuh has the same list.
NONE, RELU, SIGMOID, GELU_TANH, GELU_ERF, SILU = range(6)
GELUS = (GELU_TANH, GELU_ERF)
# The slope of these follows from their output, and that of the others from their input.
FROM_OUTPUT = (RELU, SIGMOID)
_GATES = {"silu": SILU, "gelu": GELU_ERF, "gelu_tanh": GELU_TANH}


def gate_code(activation: str) -> int:
    if activation not in _GATES:
        raise ValueError(f"activation must be 'silu', 'gelu' or 'gelu_tanh', got {activation!r}")
    return _GATES[activation]


def gelu_code(approximate: str) -> int:
    if approximate not in ("tanh", "none"):
        raise ValueError(f"approximate must be 'tanh' or 'none' (exact), got {approximate!r}")
    return GELU_TANH if approximate == "tanh" else GELU_ERF
