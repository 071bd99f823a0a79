"""What a run tells its caller."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class DataUse:
    """How much calibration data went into the statistics."""

    rows: int
    tokens: int
    rows_cut: int
    """Rows used, but only up to the longest length allowed."""
    rows_skipped: int
    """Rows in the sources that were empty or could not be read."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished output."""

    out: Path
    scheme: str
    method: str
    format: str
    group_size: int
    weight_scales: str
    linears: int
    """How many matrices were quantized."""
    quantized_share: float
    """Their share of all the source's weights, from 0 to 1."""
    bits_per_weight: float
    """What they cost on disk, scales and zero points included."""
    size_bytes: int
    left: dict[str, list[str]]
    """The matrices left as they were, by reason."""
    starved: dict[str, int]
    """Linears that saw few calibration tokens or none, such as rarely chosen experts, and how many they saw."""
    data: DataUse | None
    engines: dict[str, str | None]
    """The engines that read the format: None for those that load this output, else what keeps them from it."""
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    """What the run chose or warned of."""
    reused: bool = False
    """True when `out` already held this very output, so nothing was done."""

    @property
    def grain(self) -> str:
        return f"groups of {self.group_size}" if self.weight_scales == "group" else f"a scale per {self.weight_scales}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"out": str(self.out)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        data = values["data"] and DataUse(**values["data"])
        typed: dict[str, Any] = {"out": Path(values["out"]), "data": data}
        return cls(**values | typed)


@dataclass(frozen=True)
class Converted:
    """A checkpoint that was repacked."""

    out: Path
    source_format: str
    format: str
    linears: int
    size_bytes: int
    engines: dict[str, str | None]
    """As in `Result`."""
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"out": str(self.out)}
