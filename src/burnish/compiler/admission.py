"""Decides whether a model gets the lossy precision that was asked for, before anything is tuned at it."""

from collections.abc import Callable
from dataclasses import replace

from burnish.compiler.dropin import dropin, plain_forward
from burnish.compiler.permissions import STRICT, Permissions, is_bf16
from burnish.core.errors import BurnishError, blame
from burnish.core.task import Model
from burnish.core.torch_api import tree_leaves
from burnish.judge.model_checks import check_as_given
from burnish.judge.settings import tf32_allowed
from burnish.judge.workload import Workload

Quality = Callable[[Model], object]
"""The user's own check of a stand-in for the model. A false result is a veto."""

VETOED = "your quality check vetoed it"


def admit(workload: Workload, asked: Permissions, quality: Quality | None) -> tuple[Permissions, str | None]:
    """The permissions to go on with, and why they are not those asked for, if they are not."""
    if not asked.is_lossy:
        return asked, None
    if asked.precision == "bf16":
        asked = replace(asked, widens_outputs=not any(map(is_bf16, tree_leaves(workload.run(workload.model)))))
        workload.reset()
    if objection := _objection(workload, asked, quality):
        strict = replace(asked, precision=STRICT, widens_outputs=False)
        return strict, f"The precision is strict, not {asked.precision}: {objection}."
    return asked, None


def approves(quality: Quality | None, workload: Workload, model: Model) -> bool:
    if quality is None:
        return True
    try:
        if (answer := quality(model)) is None:
            raise TypeError("it returned None, where True accepts and False vetoes")
        return bool(answer)
    except Exception as error:
        raise BurnishError(f"The quality check failed: {blame(error)}.") from error
    finally:
        workload.reset()


def _objection(workload: Workload, asked: Permissions, quality: Quality | None) -> str | None:
    if asked.precision == "tf32" and (workload.device.type != "cuda" or tf32_allowed()):
        return "your settings allow TF32 already" if workload.device.type == "cuda" else "a CPU has no TF32"
    lossy = dropin(workload.model, asked.applied_to(plain_forward(workload.model)))
    try:
        checked = check_as_given(workload, {"": lossy}, eager=lossy)
    except BurnishError as error:
        return f"the model fails at it ({blame(error.__cause__ or error)})"
    if checked.caveat:
        return f"its error cannot be bounded, since {checked.caveat}"
    return None if approves(quality, workload, lossy) else VETOED
