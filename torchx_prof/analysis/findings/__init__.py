"""The reasons why a job is slow."""
