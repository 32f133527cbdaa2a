"""The report: one offline page with a run's curves, settings and completions."""
