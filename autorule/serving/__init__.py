"""Servers that AutoRule starts."""
