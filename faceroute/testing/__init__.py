"""Contract checks for plugin authors. The built-in components pass the same checks.

Example:
    def test_my_descriptor():
        faceroute.testing.check_part("descriptors", "mine", an_option=3)
"""

from faceroute.testing.contracts import ContractViolation, check_modality, check_part

__all__ = ["ContractViolation", "check_modality", "check_part"]
