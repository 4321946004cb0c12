"""Every way to describe a sweep becomes one `Settings` here."""
