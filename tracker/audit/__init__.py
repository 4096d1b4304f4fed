"""The audit log: who changed what in a project, and when. Every other app may write to it."""
