"""Tests that start no process and no server. They are quick enough to run on every edit."""
