"""The scorer stage: it judges finished traces, and needs nothing but the trace to do so."""
