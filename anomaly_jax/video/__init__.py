"""What any detector of video needs: reading footage, verdicts over time, and their reports."""
