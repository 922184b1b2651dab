"""Reports and findings for people. All text from jobs and files passes through as text."""
