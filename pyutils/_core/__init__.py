"""What several subjects share. Nothing here imports the rest of the package."""
