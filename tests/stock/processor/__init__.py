"""`StockProcessor` against the processor that it wraps."""
