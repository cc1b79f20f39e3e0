"""When and with whom named tensors are averaged."""
