"""Tests that use the `rollstream` command, alone and as a fleet."""
