"""The front end for ``transformers.Trainer`` and Accelerate. Only ``subclass`` can be imported without them."""
