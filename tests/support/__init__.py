"""What tests and benchmarks share, above all how they start workers, servers and namespaces."""
