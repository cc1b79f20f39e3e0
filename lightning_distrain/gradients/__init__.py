"""A gradient's way from its hook to the optimizer's step."""
