"""The lab file: its schema and its reader."""
