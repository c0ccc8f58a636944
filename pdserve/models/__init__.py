"""Model families, and reading their files."""
