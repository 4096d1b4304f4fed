"""Records and limits model calls at the HTTP layer, whichever library makes them.

`interceptor` recognizes a call, `exchange` takes it from admission to its response, and `observer` reads the response
body. None of them knows an HTTP library. Each library has a module with its patch and its `Sender`.
"""
