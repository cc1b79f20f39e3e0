"""Local steps: sync policies and the outer optimizer."""
