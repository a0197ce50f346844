"""File storage on the local file system, on S3 and at any other fsspec URL."""
