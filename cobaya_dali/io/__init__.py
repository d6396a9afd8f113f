"""Readers and writers of files. Nothing that is read from a file is executed."""
