"""The method assembled: the table of stages, their settings and their runner."""
