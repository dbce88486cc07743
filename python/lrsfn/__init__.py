"""Low Rank Saddle Free Newton for PyTorch."""
