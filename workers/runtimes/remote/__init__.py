"""Boxes at a provider: Prime, Modal or a Kubernetes cluster."""
