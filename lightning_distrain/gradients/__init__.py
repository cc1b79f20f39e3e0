"""Takes each gradient from its backward hook, through averaging, to the optimizer's step."""
