"""Converts the log events and spans of coding agents to steps. Each program is one file, listed in `convert.PROGRAMS`.

A program's spans repeat its log events, with fewer details and with other ids. Both become steps, in separate runs. The
ledger marks a span's step as a copy once the event's has arrived, and a run that has only copies is not shown.
"""
