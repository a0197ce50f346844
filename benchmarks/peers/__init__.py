"""podfold against PySpark, Dask and DuckDB, side by side: `make bench`."""
