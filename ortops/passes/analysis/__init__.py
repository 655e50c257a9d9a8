"""What a graph computes: its interface, its shapes and its values on probes."""
