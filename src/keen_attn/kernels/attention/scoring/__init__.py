"""Running a call's expression on the scores that a thread has, and drawing its dropout mask."""
