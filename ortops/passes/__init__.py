"""The graph passes behind `ortops.fuse`. Nothing in this package is public."""
