"""Reports computed from rollups. The dashboard and the API use the same objects."""
