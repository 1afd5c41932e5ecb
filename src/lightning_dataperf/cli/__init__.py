"""The `dataperf` command."""
