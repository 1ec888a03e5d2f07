"""Pure planning: options, then the nsys command, the AppDef and the batch script. No I/O."""
