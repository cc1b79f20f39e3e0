"""Server shards that workers push to and pull from, each at its own pace."""
