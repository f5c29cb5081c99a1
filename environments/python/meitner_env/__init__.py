"""The parts of the Python environment servers. They need only the standard library."""
