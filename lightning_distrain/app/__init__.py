"""``distrain-train``, and the reference models and data that its configs name by ``_target_``."""
