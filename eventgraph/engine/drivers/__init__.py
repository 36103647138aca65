"""The two engines, which differ only in how they wait, and the OS threads behind them."""
