"""Lhotse manifests in, training batches out."""
