"""The classes that users call, and the adapters for other libraries."""
