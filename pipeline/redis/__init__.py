"""The connection, the keys and the atomic transitions. No other folder knows how Redis is laid out."""
