"""Policies and critics: tensordicts in, tensordicts out."""
