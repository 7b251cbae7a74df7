"""Infrastructure without genetics or statistics: errors, diagnostics, files, threads and compilation."""
