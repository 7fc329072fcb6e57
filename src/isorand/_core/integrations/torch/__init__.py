"""PyTorch custom operators and the kernel launches behind them."""
