"""`sweep ui`: a live page for the studies in a folder. See docs/steering.md.

The server only reads study folders, as `sweep status` does, and sends the commands that `sweep`
could. The page is the report's, with live.js added.
"""
