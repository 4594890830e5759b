"""What the copies of a module share, in this process and across others."""
