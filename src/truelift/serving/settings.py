"""How a policy is served."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truelift.policy.budget import Budget


@dataclass(frozen=True)
class Settings:
    """How a policy is served. What is left out is as at the ledger's last start, or else as in the policy.

    Attributes:
        limits: Those of the fields of a `Budget` that replace the policy's own.
        until: With `profile`, as for a `Pacer`.
        lapse: The seconds after which a send that nobody has reported on is taken as unused.
        keep: The seconds after which a decision's row and outcome are forgotten.
    """

    limits: Mapping[str, Any] = field(default_factory=dict)
    until: float | None = None
    profile: Sequence[float] = ()
    holdout: float | None = None
    explore: float | None = None
    as_of: str | None = None
    lapse: float | None = None
    keep: float | None = None

    def over(self, earlier: Mapping[str, Any]) -> Settings:
        """With what was given at an `earlier` start, wherever these say nothing."""
        given = {
            name: value
            for name, value in vars(self).items()
            if value is not None and value != () and value != []
        }
        return Settings(**{**earlier, **given, "limits": _merged(earlier.get("limits", {}), self.limits)})

    def budget(self, own: Budget) -> Budget:
        return replace(Budget(**_merged(vars(own), self.limits)), overspend_risk=None)


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Some fields of a budget. A later limit replaces one of its kind and name, and exclusions add up."""
    merged = {**earlier, **later}
    for name in ("cap", "eligible", "guardrail_limits"):
        merged[name] = {**earlier.get(name, {}), **later.get(name, {})}
    return merged | {"exclude": [*dict.fromkeys([*earlier.get("exclude", ()), *later.get("exclude", ())])]}
