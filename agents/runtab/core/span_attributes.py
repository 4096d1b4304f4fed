"""The attributes that the SDK adds to OpenTelemetry spans, and that the tracker reads."""

PARENT_ID_ATTRIBUTE = "runtab.parent_id"  # on a root span: the id of the step in which it started
DUPLICATE_ATTRIBUTE = "runtab.duplicate"  # on a tool span: a step in another trace records the same call
