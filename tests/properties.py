"""Settings for property-based tests: the same examples every time, and no clock."""

from hypothesis import settings

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
