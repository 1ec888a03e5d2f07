"""Starting jobs: the scheduler hook, submit(), Job and the submitit executor."""
