"""One worker's side of training: its gradients, its updates and its share of the data."""
