"""Everything that uses Lightning's private names or replaces its methods."""
