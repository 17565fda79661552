"""Distils a DFlash2 drafter from its target."""
