"""One adapter for each trainer. Each imports its trainer's package only when it is used."""
