"""The ways into a supervisor: a planned job's batch script and tasks, and a hand-written launch line."""
