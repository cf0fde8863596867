"""Analyses of stored frames, such as differences, statistics and averages, in NumPy alone."""
