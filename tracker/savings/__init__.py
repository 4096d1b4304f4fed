"""Finds the changes that would save money.

A job analyzes each agent's runs by day: see `jobs` and `analysis`. `report` and `what_if` only sum its results.
"""
