"""The shared library, its schemas, and the device that it runs on."""
