"""Text generation by whole stacks: the suite `model`."""
