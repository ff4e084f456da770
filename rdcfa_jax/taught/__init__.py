"""The term `taught`, which looks for defects like those that a user has shown."""
