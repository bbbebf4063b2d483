"""Stage 1: check every utterance, write the manifests, and report."""
