"""The `torchx-prof` command, one module per subcommand."""
