"""The method assembled: the table of stages, their runner, and the public functions."""
