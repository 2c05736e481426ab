"""The bundle and route that produced a file of face scores, and how a score file records them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from faceroute.errors import InvalidDataset

#: The column of a score CSV that holds `ScoreSource.to_text`.
SOURCE_COLUMN = "faceroute_source"


@dataclass(frozen=True)
class ScoreSource:
    """What determines the distribution of face scores. Exactly one of `route` and `fmr` is set."""

    #: The fingerprint of the bundle.
    bundle: str
    #: The route that produced every score, or None for the cascade.
    route: str | None = None
    #: The target FMR of the cascade, which determines the route at which each comparison stops.
    fmr: float | None = None

    def __post_init__(self) -> None:
        if (self.route is None) == (self.fmr is None):
            raise ValueError(f"exactly one of route and fmr must be set, got route={self.route!r}, fmr={self.fmr!r}")

    def to_text(self) -> str:
        """Return the fields as a query string, which a spreadsheet preserves as one text cell."""
        fields = {"bundle": self.bundle, "route": self.route, "fmr": self.fmr}
        return urlencode({name: value for name, value in fields.items() if value is not None})


def get_sidecar_path(score_path: Path) -> Path:
    """Return the file that holds the source of a four-column score file, whose format allows no further field."""
    return score_path.with_name(f"{score_path.name}.source")


def parse_source(score_path: Path, texts: Collection[str]) -> ScoreSource | None:
    """Return the source that the distinct `texts` of a score file record, or None if there are none.

    Raises `InvalidDataset` if a text is malformed, or if there are several.
    """
    if not texts:
        return None
    if len(texts) > 1:
        first, second, *_ = sorted(texts)
        raise InvalidDataset(
            f"{score_path} mixes scores from several sources, such as {first[:100]!r} and {second[:100]!r}; "
            "export all of them with one bundle and route"
        )
    (text,) = texts
    try:
        fields = dict(parse_qsl(text))
        return ScoreSource(fields["bundle"], fields.get("route"), float(fields["fmr"]) if "fmr" in fields else None)
    except (KeyError, ValueError) as error:
        raise InvalidDataset(
            f"{score_path} has the malformed source {text[:100]!r}; export it again with `faceroute evaluate --scores`"
        ) from error
