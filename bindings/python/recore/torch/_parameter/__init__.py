"""A table's parameter and its `.grad`: tensor subclasses that hold no values."""
