"""`runtab gateway`: an HTTP pass-through that records and limits the model calls of programs in any language.

`app` handles a request: `target` resolves its URL, `api_keys` authenticates it, `attribution` names its run, and
`upstream_sender` passes it through the SDK's HTTP interceptor, which parses the call and acquires its hold.
"""
