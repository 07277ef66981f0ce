"""The operations that decide the model's speed."""
