"""The session stage: takes jobs, runs their rollouts, publishes their events and commits their traces."""
