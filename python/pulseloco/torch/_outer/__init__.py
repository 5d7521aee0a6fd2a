"""An OuterOptimizer's own side of a step: its parameters, their state, and its schedule."""
