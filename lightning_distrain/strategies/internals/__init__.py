"""The only code that reaches into Lightning's private names."""
