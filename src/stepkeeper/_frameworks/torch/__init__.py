"""The adapter for PyTorch. It is imported only once the program has imported torch."""
