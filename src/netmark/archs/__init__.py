"""Built-in architectures. Each adapts to the data's channels, size and class count."""
