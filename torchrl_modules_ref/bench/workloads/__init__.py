"""What is timed: a file for each family, written once for both packages."""
