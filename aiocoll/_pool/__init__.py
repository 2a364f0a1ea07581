"""Processes that talk in pairs, each at its own pace."""
