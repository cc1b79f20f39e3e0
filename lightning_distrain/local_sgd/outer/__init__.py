"""The outer optimizers, which turn the workers' mean weight change into a step of the anchors."""
