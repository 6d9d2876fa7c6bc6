"""What a group in a checkpoint says of its parameters, beyond Apex's format.

`torch.distributed.checkpoint` reads exactly the keys that the loading optimizer has. It would drop
a key that only some checkpoints have, and refuse every folder that lacks a new one. So where there
is something to say, a JSON text stands in for the True of a switch that the group has anyway. To
any other reader it is still true.
"""

from __future__ import annotations

import json
from typing import Any, Mapping, NamedTuple, Sequence

from apex._optimizers.counts import MISSED
from apex._optimizers.narrow import REMAINDERS, SCALES
from apex._optimizers.storage import MASTER

_SWITCHES = ("bias_correction", "use_muon")
_OPTIONAL_KEYS = (MASTER, *REMAINDERS.values(), SCALES)


class Note(NamedTuple):
    # For each parameter, the steps of its group that it has missed.
    missed: list[int]
    # The keys in the group's state that only some optimizers have.
    keys: list[str]


def write(group: dict[str, Any], states: Sequence[Mapping[str, Any]]) -> None:
    """`group` is a checkpoint's, and `states` are those of its parameters."""
    missed = [int(state.get(MISSED, 0)) for state in states]
    keys = [key for key in _OPTIONAL_KEYS if any(key in state for state in states)]
    facts = {**({MISSED: missed} if any(missed) else {}), **({"keys": keys} if keys else {})}
    switch = next((key for key in _SWITCHES if group.get(key)), None)
    if switch and (facts or isinstance(group[switch], str)):
        group[switch] = json.dumps(facts) if facts else True


def take(group: dict[str, Any]) -> Note:
    """Read the note of a checkpoint's `group`, and put the switch back."""
    facts, count = {}, len(group["params"])
    for switch in _SWITCHES:
        text = group.get(switch)
        if isinstance(text, str) and text.startswith("{"):
            facts, group[switch] = json.loads(text), True
    missed = facts.get(MISSED, [0] * count)
    if not (
        isinstance(missed, list) and [type(n) is int and n >= 0 for n in missed] == [True] * count
    ):
        raise ValueError(
            f"a group of state_dict must have {MISSED} for each of its {count} parameters, "
            f"got {missed}; load it into the groups that saved it"
        )
    return Note(missed, facts.get("keys", []))
