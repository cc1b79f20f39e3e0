"""The front end for a plain torch loop."""
