"""One attempt: check that a probe may be scored, run the cascade against a reference, and explain a retake."""

import math
import time
from dataclasses import dataclass

import numpy as np

from faceroute.bundle.model import Bundle
from faceroute.calibration.model import LLR_LIMIT, Evidence
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.template import Reference
from faceroute.quality.gate import get_advice
from faceroute.quality.liveness import Liveness, get_liveness_reasons
from faceroute.quality.reasons import Reason, Role, assign_role
from faceroute.results import Result, Step
from faceroute.selector.cascade import Cascade, CascadeRun
from faceroute.selector.decision import Outcome, decide_outcomes
from faceroute.selector.model import build_selector_inputs

#: The code and the problem of the retake that each of these outcomes causes.
RETAKE_CAUSES = {
    Outcome.NOT_COMPARABLE: ("neither_recognisable", "neither this face nor the reference is clearly recognisable"),
    Outcome.INCONCLUSIVE: ("inconclusive", "the photo is too poor to tell whom it shows"),
}


@dataclass(frozen=True)
class Attempt:
    """The result of one verification, with the inputs from which a monitor can recheck it."""

    result: Result
    bundle: Bundle
    probe: Probe
    #: None if the reference photo needs a retake.
    reference: Reference | None
    #: The strongest route alone, at the same FMR. None if that route decided, or if no cascade did.
    recheck_cascade: Cascade | None


def check_probe(probe: Probe, liveness: Liveness | None, role: Role | None = "probe") -> tuple[Reason, ...]:
    """Return the reasons why `probe` needs a retake before it may be scored, each assigned to `role`.

    The `liveness` check, if there is one, runs only on a probe that passes the quality gate.
    """
    reasons = probe.retake_reasons
    if liveness and probe.face and not reasons:
        reasons = get_liveness_reasons(liveness, [probe.face, *probe.other_frames])
    return assign_role(reasons, role)


def compare_probe(
    bundle: Bundle, cascade: Cascade, probe: Probe, reference: Reference
) -> tuple[Outcome, tuple[Step, ...]]:
    """Run `cascade` on a usable `probe` and a `reference`. Return the outcome, and a step for each route that ran."""
    assert probe.quality
    reference = reference.impute_recognisability(probe.recognisability)
    if not bundle.gate.is_comparable(probe.recognisability, reference.recognisability):
        return Outcome.NOT_COMPARABLE, ()

    run = CascadeRun(
        cascade, build_selector_inputs(probe.quality_row, reference.quality_row, np.array([reference.photo_count]))
    )
    steps = []
    for route_name, _ in run.iterate_routes():
        start_time = time.perf_counter()
        evidence = reference.score_probe(bundle, route_name, probe)
        run.add_evidence(Evidence(evidence.z_score[0], evidence.llr[0]))
        steps.append(_create_step(route_name, evidence, run, milliseconds=(time.perf_counter() - start_time) * 1000))

    outcome = decide_outcomes(
        bundle.gate,
        z_score=run.z_score.item(),
        threshold=run.threshold.item(),
        llr=steps[-1].llr,
        probe_recognisability=probe.recognisability,
        probe_yaw=probe.quality.yaw,
        reference_recognisability=reference.recognisability,
    )
    return Outcome(outcome.item()), tuple(steps)


def get_outcome_reasons(outcome: Outcome, probe: Probe) -> tuple[Reason, ...]:
    """Return the reason for the retake that `outcome` causes for `probe`. It is empty for a match or a non-match."""
    if outcome not in RETAKE_CAUSES:
        return ()
    assert probe.quality
    code, problem = RETAKE_CAUSES[outcome]
    return probe.adapt_advice(Reason(code, problem, get_advice(probe.quality), "probe"))


def _create_step(route_name: str, evidence: Evidence, run: CascadeRun, milliseconds: float) -> Step:
    """Describe the route that `run` has just evaluated. A score that is not finite is reported as the lowest LLR."""
    llr = evidence.llr.item()
    z_score = evidence.z_score.item()
    if not math.isfinite(llr + z_score):
        llr = z_score = -LLR_LIMIT
    threshold = run.threshold.item()
    if threshold == math.inf:
        threshold = None
    if run.accepted.item():
        return Step(route_name, llr, z_score, threshold, "match", milliseconds)
    return Step(route_name, llr, z_score, threshold, "no_match" if run.is_finished else "handed_on", milliseconds)
