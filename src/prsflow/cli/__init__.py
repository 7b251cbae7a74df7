"""The command line. `main` imports the module of a command only when that command is called."""
