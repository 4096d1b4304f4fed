"""Decides whether a step may begin, under the limits in code and the budgets on the tracker. Start at `admission`."""
