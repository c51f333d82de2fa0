"""The session stage: it takes jobs, publishes their events, and commits their traces."""
