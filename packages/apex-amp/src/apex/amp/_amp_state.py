"""amp's process-wide state, where Apex's clients look for it."""

from apex._amp.optimizer import master_params
from apex._amp.state import _amp_state, maybe_print

__all__ = ["_amp_state", "master_params", "maybe_print"]
