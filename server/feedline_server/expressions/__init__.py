"""The expressions of map and filter: parsed against an allow-list, type-checked, and evaluated on whole blocks."""
