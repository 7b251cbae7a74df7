"""The public Python API, which `prsflow` exports. It runs the same code as the workflow."""
