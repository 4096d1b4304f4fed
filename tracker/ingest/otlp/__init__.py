"""OTLP/HTTP ingestion.

`views` receives a request, and `signals` ingests it: `decode_protobuf` or `decode_json` decodes its records, and
`traces` or `coding_agents` converts them to steps of the native protocol.
"""
