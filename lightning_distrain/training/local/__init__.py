"""Local steps: workers step alone, and exchange the changes of their weights."""
