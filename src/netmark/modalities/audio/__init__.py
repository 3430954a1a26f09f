"""Sound classifiers: their data, networks, and the attacks that need waveforms."""
