"""What a diagnosis is made of."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from tunefork._analysis.wording import wrapped
from tunefork._errors import listed

Severity = Literal["fault", "hint"]


@dataclass(frozen=True, repr=False)
class Finding:
    kind: str
    """A stable name, such as "never-reported"."""
    severity: Severity
    """A hint is worth knowing, but sound runs can have it too."""
    message: str
    cause: str
    fix: str
    trial_ids: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        details = {"trials": listed(self.trial_ids, 5), "cause": self.cause, "fix": self.fix}
        lines = [wrapped(text, f"  {label:<8}") for label, text in details.items() if text]
        return "\n".join([wrapped(self.message, f"{self.severity.capitalize()}: ", "  "), *lines])
