"""What `checks` needs to know about a Python project: its layout, imports, source code and interpreter."""
