"""Selective fusion of the face with other modalities: one decision at one target FMR, from as few samples as needed."""

from faceroute.multimodal.face import FaceModality
from faceroute.multimodal.modality import Comparison, Modality
from faceroute.multimodal.policy import Policy
from faceroute.multimodal.runner import Runner, Verdict

__all__ = ["Comparison", "FaceModality", "Modality", "Policy", "Runner", "Verdict"]
