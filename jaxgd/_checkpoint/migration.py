"""Brings a save of an earlier format up to the present one."""

from typing import Any

from jaxgd._checkpoint.schema import Arrays

_FORMAT_1_NAMES = {
    "state/tally/first_loss": "loss/first",
    "state/tally": "sums",
    "state/watch/previous": "loss/previous",
    "state/watch/best": "loss/lowest",
    "state/watch/since_best": "loss/since_lowest",
    "state/watch/rising": "loss/rising",
    "state/watch/level": "loss/level",
    "state/watch/next_review": "next_review",
    "state/watch/best_params": "best/params",
    "state/watch/best_model": "best/model",
    # These come later in a save, so with validation they replace the two above.
    "state/champion/params": "best/params",
    "state/champion/model": "best/model",
    "state/champion/loss": "validation/lowest",
    "state/champion/waited": "validation/since_lowest",
    "state/rule_memory": "rule",
    "state/epoch_params": "epoch_start",
    "state/seed": "origin/seed",
    "state/start": "origin/params",
    "state/cut": "origin/batching",
}
_FORMAT_1_AVERAGED_ADAM = {
    "steps": "averaged_adam/steps",
    "boldness": "averaged_adam/damping",
    "origin": "averaged_adam/anchor",
    "reach": "averaged_adam/distance",
    "momentum": "averaged_adam/first_moment",
    "power": "averaged_adam/second_moment",
    "average": "averaged_adam/average",
}
_FORMAT_1_FULL_BATCH = {
    "eigen": "newton",
    "radius": "newton/radius",
    "preconditioner": "lbfgs",
    **{name: f"lbfgs/{name}" for name in ("age", "pairs", "failures", "steps", "changes")},
    "value": "evaluation/value",
    "gradient": "evaluation/gradient",
    "evaluated": "evaluation/is_current",
}


def migrated(header: dict[str, Any], arrays: Arrays) -> Arrays:
    if header["format"] > 1:
        return arrays
    names = dict(_FORMAT_1_NAMES)
    if header["notes"]["own_method"]:
        method = _FORMAT_1_FULL_BATCH if header["notes"]["exact"] else _FORMAT_1_AVERAGED_ADAM
        names |= {f"state/optimizer/{old}": new for old, new in method.items()}

    def renamed(name: str) -> str:
        for old, new in names.items():
            if name == old or name.startswith(old + "/"):
                return new + name.removeprefix(old)
        return name.removeprefix("state/")

    return {renamed(name): array for name, array in arrays.items()}
