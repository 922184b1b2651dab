"""What users see of a job: its contents, and their form on a terminal and on a page."""
