"""Resources that a worker keeps on its host: child processes, the scratch folder and the cache."""
