"""The warp-specialised MLA decode kernel."""
