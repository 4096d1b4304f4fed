"""Monthly statements, and the reports that are sent to channels on a schedule."""
