"""The storage tier's bytes: pages in a folder or a bucket, which any number of workers share."""
