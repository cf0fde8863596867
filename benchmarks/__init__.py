"""trajstore against its peers: python -m benchmarks [--quick] [SECTION ...]"""
