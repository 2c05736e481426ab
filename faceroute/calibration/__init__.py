"""From raw scores to z-scores, log-likelihood ratios and thresholds."""
