"""Calculates the price of a call. The SDK and the tracker share this code, so that a limit and the bill agree.

Start at `price_list`. Only `usage` and `modifiers` are quick to import: the other modules load genai-prices.
"""
