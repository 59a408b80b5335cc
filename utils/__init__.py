"""What every folder needs: errors, defaults, files and processes."""
