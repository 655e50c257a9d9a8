"""`ortops bench`: check each kernel against a plain implementation, then time it."""
