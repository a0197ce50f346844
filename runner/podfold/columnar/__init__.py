"""Keys and values as Arrow columns, and their binary encodings."""
