"""What every layer stands on: config, the run directory, files, hardware and statistics."""
