"""A running engine as every way in sees it, and the checks that each request passes."""
