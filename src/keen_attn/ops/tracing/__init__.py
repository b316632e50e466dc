"""From a user's Python function to the text of `expressions.py`. Dynamo can inline all of this."""
