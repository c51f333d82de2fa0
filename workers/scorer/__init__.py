"""The scorer stage: computes the rewards of finished rollouts from their traces alone."""
