"""Files and frames, read and written in pieces. Nothing here knows of campaigns."""
