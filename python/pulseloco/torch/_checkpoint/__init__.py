"""The state_dicts of an OuterOptimizer and a Reducer: their format, and how they are read."""
