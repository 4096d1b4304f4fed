"""Records and limits the model responses on a WebSocket connection.

`session` makes an attempt of each response, and knows no WebSocket library. `websockets` patches that library.
"""
