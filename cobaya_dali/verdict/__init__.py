"""The assessment of Fisher and DALI against a reference posterior."""
