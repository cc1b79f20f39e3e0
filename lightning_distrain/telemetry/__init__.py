"""Where the time goes, and what another setting would cost: metrics, the profile, and the tuner's choice."""
