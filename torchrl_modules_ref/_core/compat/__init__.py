"""Every use of a private name of another library, so that an upgrade has one place to check."""
