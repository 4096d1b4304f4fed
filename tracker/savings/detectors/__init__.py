"""Each detector takes one day's runs or model calls, and yields a `StepSaving` for each step that a change affects."""
