"""The bounds and the tree of the 0/1 knapsack."""
